<mujoco model="workbench">
  <include file="arm.xml"/>
  <worldbody>
    <geom name="floor" type="plane" size="1.2 1.2 0.1" pos="0 0 -0.5" rgba="0.8 0.81 0.83 1"/>
    <geom name="bench" type="box" size="0.35 0.5 0.02" pos="0.2 0 -0.02" rgba="0.62 0.5 0.38 1"/>
    <geom name="shelf" type="box" size="0.1 0.08 0.04" pos="0.3 0.36 0.04" rgba="0.3 0.55 0.55 1"/>
    <body name="can" pos="0.42 0.14 0.035">
      <freejoint/>
      <geom type="cylinder" size="0.025 0.035" mass="0.3" rgba="0.8 0.25 0.2 1"/>
    </body>
    <body name="ingot" pos="0.27 0.12 0.025">
      <freejoint/>
      <geom type="box" size="0.04 0.025 0.025" mass="2.6" rgba="0.85 0.7 0.2 1"/>
    </body>
    <!-- With a higher priority, its own friction counts at every contact; otherwise MuJoCo takes the larger one. -->
    <body name="soap" pos="0.44 -0.02 0.0175">
      <freejoint/>
      <geom type="box" size="0.035 0.022 0.0175" mass="0.15" friction="0.04" priority="1" rgba="0.9 0.6 0.8 1"/>
    </body>
    <!-- Its centre of mass lies 3 cm from its middle, towards the head. -->
    <body name="mallet" pos="0.3 -0.12 0.015">
      <freejoint/>
      <geom type="box" size="0.04 0.015 0.015" pos="-0.02 0 0" mass="0.02" rgba="0.8 0.68 0.45 1"/>
      <geom type="box" size="0.02 0.015 0.015" pos="0.04 0 0" mass="0.1" rgba="0.3 0.32 0.36 1"/>
    </body>
    <body name="crate" pos="0.25 -0.32 0.02">
      <freejoint/>
      <geom type="box" size="0.05 0.05 0.02" mass="0.5" rgba="0.35 0.5 0.3 1"/>
    </body>
  </worldbody>
</mujoco>
