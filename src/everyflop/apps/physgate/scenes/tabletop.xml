<mujoco model="tabletop">
  <include file="arm.xml"/>
  <worldbody>
    <geom name="floor" type="plane" size="1.2 1.2 0.1" pos="0 0 -0.5" rgba="0.8 0.81 0.83 1"/>
    <geom name="table" type="box" size="0.55 0.5 0.02" pos="0.4 0 -0.02" rgba="0.76 0.62 0.44 1"/>
    <geom name="tray" type="box" size="0.09 0.08 0.005" pos="0.36 0.28 0.005" rgba="0.3 0.55 0.55 1"/>
    <geom name="divider" type="box" size="0.16 0.008 0.09" pos="0.42 0.1 0.09" rgba="0.6 0.64 0.7 1"/>
    <body name="red" pos="0.45 -0.08 0.02">
      <freejoint/>
      <geom type="box" size="0.02 0.02 0.02" mass="0.1" rgba="0.85 0.2 0.2 1"/>
    </body>
    <body name="green" pos="0.32 -0.16 0.02">
      <freejoint/>
      <geom type="box" size="0.02 0.02 0.02" mass="0.1" rgba="0.2 0.65 0.3 1"/>
    </body>
    <body name="blue" pos="0.45 -0.24 0.02">
      <freejoint/>
      <geom type="box" size="0.02 0.02 0.02" mass="0.3" rgba="0.2 0.35 0.85 1"/>
    </body>
  </worldbody>
</mujoco>
