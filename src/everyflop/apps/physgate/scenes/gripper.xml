<!-- A parallel gripper that opens to 8 cm. Include it in the last link of an arm, and drives.xml at the top level. -->
<mujocoinclude>
  <geom name="palm" type="box" size="0.02 0.055 0.015" pos="0 0 0.015" mass="0.3" rgba="0.2 0.22 0.26 1"/>
  <site name="tool" pos="0 0 0.085"/>
  <body name="left_finger" pos="0 0 0.03">
    <joint name="left_finger" type="slide" axis="0 1 0" range="0 0.04" damping="40" armature="0.5"/>
    <geom name="left_pad" type="box" size="0.012 0.005 0.0325" pos="0 0.005 0.0325" mass="0.04" friction="0.8" rgba="0.35 0.38 0.42 1"/>
  </body>
  <body name="right_finger" pos="0 0 0.03">
    <joint name="right_finger" type="slide" axis="0 -1 0" range="0 0.04" damping="40" armature="0.5"/>
    <geom name="right_pad" type="box" size="0.012 0.005 0.0325" pos="0 -0.005 0.0325" mass="0.04" friction="0.8" rgba="0.35 0.38 0.42 1"/>
  </body>
</mujocoinclude>
