<mujoco model="stockroom">
  <include file="rover.xml"/>
  <worldbody>
    <geom name="floor" type="plane" size="2.7 2.2 0.1" pos="1.5 0 0" rgba="0.8 0.81 0.83 1"/>
    <geom name="partition" type="box" size="0.04 1.3 0.45" pos="1.5 -0.9 0.45" rgba="0.68 0.71 0.76 1"/>
    <geom name="cage_front" type="box" size="0.04 0.6 0.45" pos="3 1.6 0.45" rgba="0.68 0.71 0.76 1"/>
    <geom name="cage_side" type="box" size="0.6 0.04 0.45" pos="3.6 1 0.45" rgba="0.68 0.71 0.76 1"/>
    <geom name="rack" type="box" size="0.45 0.2 0.3" pos="0.3 -1 0.3" rgba="0.76 0.62 0.44 1"/>
    <geom name="desk" type="box" size="0.2 0.45 0.35" pos="3.2 -0.2 0.35" rgba="0.3 0.55 0.55 1"/>
    <body name="carton" pos="0.2 -0.92 0.63">
      <freejoint/>
      <geom type="box" size="0.025 0.025 0.03" mass="0.3" rgba="0.85 0.35 0.2 1"/>
    </body>
    <!-- The fingers can hold 1.63 kg at best, so this one is lifted in some rollouts and not in others. -->
    <body name="toolbox" pos="0 -0.92 0.635">
      <freejoint/>
      <geom type="box" size="0.05 0.028 0.035" mass="1.4" rgba="0.85 0.7 0.2 1"/>
    </body>
    <body name="battery" pos="0.45 -0.92 0.635">
      <freejoint/>
      <geom type="box" size="0.05 0.03 0.035" mass="4" rgba="0.2 0.22 0.26 1"/>
    </body>
  </worldbody>
</mujoco>
