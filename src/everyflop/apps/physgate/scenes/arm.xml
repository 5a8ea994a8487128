<!-- A fixed arm with six joints and a spherical wrist. It stands at the origin and reaches about 0.65 m. -->
<mujocoinclude>
  <include file="drives.xml"/>
  <default>
    <default class="arm">
      <joint armature="0.3" damping="2"/>
      <geom type="capsule" rgba="0.88 0.89 0.91 1"/>
      <position kp="4000" kv="150" forcerange="-80 80"/>
    </default>
  </default>
  <worldbody>
    <geom name="pedestal" type="box" size="0.06 0.06 0.025" pos="0 0 0.025" rgba="0.2 0.22 0.26 1"/>
    <body name="turret" pos="0 0 0.16">
      <joint name="pan" class="arm" axis="0 0 1" range="-2.9 2.9"/>
      <geom class="arm" fromto="0 0 -0.055 0 0 0" size="0.05" mass="2" rgba="0.95 0.55 0.15 1"/>
      <body name="upper_arm">
        <joint name="shoulder" class="arm" axis="0 1 0" range="-1.9 1.9"/>
        <geom class="arm" fromto="0 0 0 0 0 0.36" size="0.036" mass="2"/>
        <body name="elbow" pos="0 0 0.36">
          <joint name="elbow" class="arm" axis="0 1 0" range="-0.1 2.6"/>
          <geom class="arm" fromto="0 -0.015 0 0 0.015 0" size="0.04" mass="0.6" rgba="0.95 0.55 0.15 1"/>
          <body name="forearm">
            <joint name="forearm_roll" class="arm" axis="0 0 1" range="-2.9 2.9"/>
            <geom class="arm" fromto="0 0 0 0 0 0.33" size="0.028" mass="1.2"/>
            <body name="wrist" pos="0 0 0.33">
              <joint name="wrist_pitch" class="arm" axis="0 1 0" range="-2.1 2.1"/>
              <geom class="arm" fromto="0 0 0 0 0 0.045" size="0.03" mass="0.4" rgba="0.95 0.55 0.15 1"/>
              <body name="hand" pos="0 0 0.07">
                <joint name="wrist_roll" class="arm" axis="0 0 1" range="-3.1 3.1"/>
                <include file="gripper.xml"/>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <contact>
    <exclude body1="upper_arm" body2="forearm"/>
  </contact>
  <actuator>
    <position name="pan" class="arm" joint="pan"/>
    <position name="shoulder" class="arm" joint="shoulder"/>
    <position name="elbow" class="arm" joint="elbow"/>
    <position name="forearm_roll" class="arm" joint="forearm_roll" kp="1500" kv="40" forcerange="-25 25"/>
    <position name="wrist_pitch" class="arm" joint="wrist_pitch" kp="1500" kv="40" forcerange="-25 25"/>
    <position name="wrist_roll" class="arm" joint="wrist_roll" kp="1500" kv="40" forcerange="-25 25"/>
  </actuator>
</mujocoinclude>
