<!-- A mobile manipulator: an omnidirectional base, a lift, and a folding arm that moves in the horizontal plane. -->
<mujocoinclude>
  <include file="drives.xml"/>
  <default>
    <default class="rover">
      <joint armature="0.3" damping="2"/>
      <geom type="capsule" rgba="0.88 0.89 0.91 1"/>
      <position kp="2000" kv="80" forcerange="-40 40"/>
    </default>
  </default>
  <worldbody>
    <body name="chassis">
      <joint name="base_x" type="slide" axis="1 0 0" range="-1 4" damping="20"/>
      <joint name="base_y" type="slide" axis="0 1 0" range="-2 2" damping="20"/>
      <joint name="base_yaw" axis="0 0 1" damping="2"/>
      <geom name="chassis" type="box" size="0.22 0.2 0.1" pos="0 0 0.14" mass="30" rgba="0.15 0.45 0.75 1"/>
      <geom name="mast" type="box" size="0.03 0.04 0.5" pos="-0.06 0 0.74" mass="4" rgba="0.2 0.22 0.26 1"/>
      <body name="carriage" pos="0.05 0 0">
        <joint name="lift" class="rover" type="slide" axis="0 0 1" range="0.5 1.2" damping="50"/>
        <geom type="box" size="0.04 0.04 0.04" pos="-0.03 0 0" mass="1.5" rgba="0.15 0.45 0.75 1"/>
        <body name="upper_arm" pos="0.03 0 0">
          <joint name="shoulder" class="rover" axis="0 0 1" range="-1.7 1.7"/>
          <geom class="rover" fromto="0 0 0 0.32 0 0" size="0.03" mass="1.2"/>
          <body name="forearm" pos="0.32 0 -0.065">
            <joint name="elbow" class="rover" axis="0 0 1" range="-2.7 2.7"/>
            <geom class="rover" fromto="0 0 0 0.32 0 0" size="0.028" mass="0.9"/>
            <body name="hand" pos="0.32 0 -0.03" quat="0 1 0 0">
              <joint name="wrist" class="rover" axis="0 0 1" range="-3.1 3.1"/>
              <include file="gripper.xml"/>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position name="base_x" joint="base_x" kp="30000" kv="2200" forcerange="-300 300"/>
    <position name="base_y" joint="base_y" kp="30000" kv="2200" forcerange="-300 300"/>
    <position name="base_yaw" joint="base_yaw" kp="5000" kv="250" forcerange="-100 100"/>
    <position name="lift" joint="lift" kp="30000" kv="800" forcerange="-300 300"/>
    <position name="shoulder" class="rover" joint="shoulder"/>
    <position name="elbow" class="rover" joint="elbow"/>
    <position name="wrist" class="rover" joint="wrist" kp="1000" kv="35" forcerange="-20 20"/>
  </actuator>
</mujocoinclude>
