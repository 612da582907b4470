<mujoco model="drone">
  <!-- A two-rotor craft that moves in the x-z plane. It weighs 1 kg, so each rotor hovers at 4.9 N. -->
  <option timestep="0.01"/>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1=".6 .75 .95" rgb2="1 1 1" width="64" height="64"/>
  </asset>
  <worldbody>
    <light pos="0 -3 3" dir="0 1 -1"/>
    <camera name="track" pos="0 -3.5 0" xyaxes="1 0 0 0 0 1"/>
    <site name="target" size=".15" rgba=".1 .7 .2 .4"/>
    <body name="frame">
      <joint name="x" type="slide" axis="1 0 0" damping=".5"/>
      <joint name="z" type="slide" axis="0 0 1" damping=".5"/>
      <joint name="pitch" type="hinge" axis="0 1 0" damping=".2"/>
      <geom type="box" size=".25 .05 .03" mass="1" rgba=".2 .2 .25 1"/>
      <site name="left" type="cylinder" pos="-.2 0 .05" size=".12 .01" rgba=".9 .3 .1 1"/>
      <site name="right" type="cylinder" pos=".2 0 .05" size=".12 .01" rgba=".9 .3 .1 1"/>
    </body>
  </worldbody>
  <actuator>
    <motor site="left" gear="0 0 1 0 0 0" ctrlrange="0 10"/>
    <motor site="right" gear="0 0 1 0 0 0" ctrlrange="0 10"/>
  </actuator>
</mujoco>
