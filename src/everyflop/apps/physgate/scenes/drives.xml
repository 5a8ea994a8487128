<!-- What both robots share: the solver's settings and the gripper's drive, which presses with 10 N a finger. -->
<mujocoinclude>
  <compiler angle="radian"/>
  <!-- Elliptic cones with a high impratio keep a held object from creeping out of the fingers. -->
  <option timestep="0.004" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <default>
    <geom solref="0.01 1" solimp="0.95 0.99 0.001" friction="0.6"/>
  </default>
  <tendon>
    <fixed name="grip">
      <joint joint="left_finger" coef="0.5"/>
      <joint joint="right_finger" coef="0.5"/>
    </fixed>
  </tendon>
  <equality>
    <joint joint1="left_finger" joint2="right_finger" solref="0.01 1" solimp="0.95 0.99 0.001"/>
  </equality>
  <contact>
    <exclude body1="left_finger" body2="right_finger"/>
  </contact>
  <actuator>
    <position name="grip" tendon="grip" kp="2500" ctrlrange="0 0.04" forcerange="-20 20"/>
  </actuator>
</mujocoinclude>
