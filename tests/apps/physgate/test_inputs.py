import json
import random
import shutil

import pytest

from everyflop.apps import physgate as public
from everyflop.apps.physgate.plan import load_plan, parse_plan
from everyflop.apps.physgate.scene import load_scene
from everyflop.core.errors import InputError
from tests.apps.physgate.helpers import STACK, WAIT, edit, judge, shipped

# Unlike the shipped robots: degrees, gears, a turned tool site, a gripper commanded from 0 to 255, a mesh, its own
# sensor and keyframe, and links without names.
GANTRY = """<mujoco>
  <option timestep="0.002" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <compiler meshdir="meshes"/>
  <asset><mesh name="block" file="block.obj"/></asset>
  <worldbody>
    <geom name="ground" type="plane" size="0 0 1"/>
    <geom name="plate" type="cylinder" size="0.08 0.01" pos="0.2 0.2 0.01"/>
    <body name="block" pos="-0.1 0 0.021" euler="0 0 25"><freejoint/><geom type="mesh" mesh="block" mass="0.2"/></body>
    <body pos="0 0 0.5">
      <joint name="x" type="slide" axis="1 0 0" range="-0.5 0.5"/>
      <joint name="y" type="slide" axis="0 1 0" range="-0.5 0.5"/>
      <geom type="box" size="0.03 0.03 0.03" mass="2"/>
      <body>
        <joint name="z" type="slide" axis="0 0 1" range="-0.45 0"/>
        <joint name="turn" range="-170 170" armature="0.05"/>
        <geom type="box" size="0.06 0.02 0.01" mass="1"/>
        <site name="tcp" pos="0 0 -0.07" euler="180 0 90"/>
        <body name="a"><joint name="a" type="slide" axis="1 0 0" range="0 0.045" damping="30" armature="0.3"/>
          <geom type="box" size="0.004 0.01 0.035" pos="0.004 0 -0.045"/></body>
        <body name="b"><joint name="b" type="slide" axis="-1 0 0" range="0 0.045" damping="30" armature="0.3"/>
          <geom type="box" size="0.004 0.01 0.035" pos="-0.004 0 -0.045"/></body>
      </body>
    </body>
  </worldbody>
  <tendon><fixed name="jaws"><joint joint="a" coef="0.5"/><joint joint="b" coef="0.5"/></fixed></tendon>
  <equality><joint joint1="a" joint2="b"/></equality>
  <actuator>
    <general name="jaws" tendon="jaws" biastype="affine" gainprm="0.176" biasprm="0 -1000 0" ctrlrange="0 255"/>
    <position joint="x" kp="3000" kv="200"/>
    <position joint="y" kp="800" kv="50" gear="2"/>
    <position joint="z" kp="1000" kv="60"/>
    <position joint="turn" kp="100" kv="4"/>
  </actuator>
  <sensor><framepos objtype="site" objname="tcp"/></sensor>
  <keyframe><key name="rest"/></keyframe>
</mujoco>"""
GANTRY_FILE = """version = 1
mjcf = "gantry.xml"
objects = ["block"]
surfaces = ["ground", "plate"]
[robot]
joints = ["x", "y", "z", "turn"]
home = [0, 0, -0.2, 0]
tool_site = "tcp"
gripper = { actuator = "jaws", fingers = ["a", "b"], open = 255, closed = 0 }
"""
BLOCK = "".join(f"v {x} {y} {z}\n" for x in (-0.03, 0.03) for y in (-0.025, 0.025) for z in (-0.02, 0.02))
BLOCK += "f 1 2 4 3\nf 5 7 8 6\nf 1 5 6 2\nf 3 4 8 7\nf 1 3 7 5\nf 2 6 8 4\n"


@pytest.fixture
def gantry(tmp_path):
    (tmp_path / "cell" / "meshes").mkdir(parents=True)
    for name, text in {"gantry.xml": GANTRY, "gantry.toml": GANTRY_FILE, "meshes/block.obj": BLOCK}.items():
        (tmp_path / "cell" / name).write_text(text)
    return tmp_path / "cell" / "gantry.toml"


def test_a_user_s_own_robot_picks_and_places_a_mesh(gantry, physgate, tmp_path):
    steps = [{"action": "pick", "object": "block"}, {"action": "place", "object": "block", "on": "plate"}]
    verdict = public.check({"goal": ["block on plate"], "steps": steps}, gantry, rollouts=2)
    assert (verdict.failure, verdict.successes) == (None, 2)
    assert physgate("replay", "--html", tmp_path / "report.html")[0] == 0


def test_scene_hash_follows_meshes_and_rules_but_not_folders_or_comments(gantry, tmp_path):
    original = load_scene(gantry).sha256
    moved = shutil.copytree(gantry.parent, tmp_path / "somewhere else")
    edit(moved / "gantry.xml", "<worldbody>", "<!-- note --><worldbody>")
    assert load_scene(moved / "gantry.xml").sha256 == original
    edit(moved / "meshes" / "block.obj", "v 0.03 0.025 0.02", "v 0.03 0.025 0.019")
    assert load_scene(moved / "gantry.toml").sha256 != original
    assert load_scene(edit(gantry, "[robot]", "rules.max_payload = 9\n[robot]")).sha256 != original


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them_read_the_same(examples, encoding):
    plan = examples / "tabletop" / "good_stack.json"
    expected = load_plan(edit(plan, "Stack", "Empilé"), shipped("tabletop"))
    for path in (plan, examples / "tabletop.toml", examples / "tabletop.xml"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    scene = load_scene(examples / "tabletop.toml")
    assert (scene.sha256, load_plan(plan, scene)) == (shipped("tabletop").sha256, expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            '[{"action": "wait", "seconds": 1}, {"action": "pick", "object": "Red"}]',
            "step 2: unknown object 'Red'. Did you mean 'red'",
        ),
        ('[{"action": "push", "object": "red", "to": [0.4, NaN]}]', "step 1, to[1]: nan is not a finite number"),
        ('[{"action": "wait", "seconds": 1e999}]', "step 1, seconds: inf is not a finite number"),
        (
            '[{"action": "wait", "seconds": 400}, {"action": "wait", "seconds": 400}]',
            "step 2: the waits add up to 800 s",
        ),
        ('[{"action": "pick", "object": "red", "sped": 1}]', "step 1: Object contains unknown field `sped`"),
        ('[{"action": "pick", "object": "red", "speed": 9, "speed": 0.1}]', "'speed' stands twice"),
        ('[{"action": "move_joints", "positions": [0]}]', "step 1, positions: 1 values for 6 joints"),
        ('[{"action": "navigate", "to": "dock"}]', "step 1: this scene's robot is fixed"),
        ('{"goal": ["red under tray"], "steps": [{"action": "wait", "seconds": 1}]}', "goal 1: cannot read"),
        ('{"task": "\\ud800", "steps": [{"action": "wait", "seconds": 1}]}', "task: the text holds half"),
        ('{"version": 2, "steps": []}', "has version 2"),
        ('[\n{"action": "wait",}]', "line 2: not valid JSON"),
        pytest.param(json.dumps(WAIT * 201), "there are 201, and a plan has 1 to 200", id="endless"),
        pytest.param("[" * 100_000, "nested more than", id="deep"),
        pytest.param("[" + "9" * 5000 + "]", "digits", id="long number"),
        ("[]", "there are 0"),
        ("", "not valid JSON"),
    ],
)
def test_a_bad_plan_is_refused_with_its_place(physgate, tmp_path, log_path, text, words):
    (tmp_path / "plan.json").write_text(text)
    status, out, error = physgate("check", tmp_path / "plan.json", "--scene", "tabletop")
    assert (status, out) == (2, "")
    assert "plan.json" in error and words in error
    assert not log_path.exists()


def test_a_plan_pasted_from_a_chat_reads_the_same():
    scene = shipped("tabletop")
    assert parse_plan(f"```json\n{json.dumps(STACK)}\n```\n", scene) == parse_plan(STACK, scene)


def test_a_damaged_plan_is_either_read_or_refused_and_never_crashes():
    junk = [None, True, -1, 10**400, 1e308, "", "red", [], [[]], [1, 2], {}, {"a": 1}, "red at 1, 2"]
    chance, refused = random.Random(0), 0
    for _ in range(500):
        plan = json.loads(json.dumps({"steps": STACK}))
        target = chance.choice([plan, *plan["steps"]])
        target[chance.choice([*target, "speed", "at", "goal", "version"])] = chance.choice(junk)
        try:
            parse_plan(plan, shipped("tabletop"))
        except InputError:
            refused += 1
    assert 350 < refused < 500


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("tabletop.xml", "<freejoint/>", "<freejoint>", "tabletop.xml: XML parse error"),
        ("tabletop.xml", 'size="0.02 0.02 0.02"', 'size="0 0.02 0.02"', "line 10"),
        ("tabletop.xml", 'mass="0.1"', 'mass="0.1" friction="nan"', "not a finite number"),
        ("tabletop.xml", "arm.xml", "absent.xml", "absent.xml"),
        ("tabletop.xml", 'pos="0.45 -0.08 0.02"', 'pos="0.45 -0.08 0.2"', "'red' is not at rest"),
        ("drives.xml", 'impratio="10"/>', '><flag contact="disable"/></option>', 'contact="disable"'),
        ("drives.xml", 'impratio="10"', 'gravity="0 0 -1e12"', "diverges"),
        ("arm.xml", '<position name="pan" class="arm"', '<motor name="pan"', "'pan' needs exactly one <position>"),
        ("gripper.xml", 'name="tool"', 'name="tool" euler="0 0 1.5708"', "the site's orientation"),
        ("tabletop.toml", '"green", ', "", "body green has a free joint"),
        ("tabletop.toml", '"elbow"', '"elbo"', "unknown joint 'elbo'. Did you mean 'elbow'"),
        ("tabletop.toml", "max_payload", "max_paylod", "rules: Object contains unknown field `max_paylod`"),
        ("tabletop.toml", "max_payload = 3.0", "max_payload = nan", "rules.max_payload: nan"),
        ("tabletop.toml", "home = [0.0", "home = [3.0", "joint pan would be at 3"),
        ("tabletop.toml", "max = [0.7", "max = [-0.7", "min must lie below max"),
        ("tabletop.toml", "[rules]", "[rules", "line 18"),
        ("tabletop.toml", "version = 1", "version = 2", "has version 2"),
    ],
)
def test_a_broken_scene_is_refused_with_its_place(examples, monkeypatch, name, old, new, words):
    monkeypatch.chdir(examples)
    edit(examples / name, old, new)
    with pytest.raises(InputError) as raised:
        load_scene(examples / "tabletop.toml")
    assert words in str(raised.value)
    assert not list(examples.glob("*.TXT"))


def test_a_robot_that_starts_inside_a_keep_out_zone_cannot_even_wait(examples):
    scene = load_scene(edit(examples / "tabletop.toml", "max = [0.7, -0.38", "max = [0.7, 0.38"))
    assert judge(WAIT, scene).verdict.failure.cause == "keep_out"


@pytest.mark.parametrize(
    "option", [("--rollouts", 0), ("--seed", -1), ("--device", "tpu"), ("--timeout", "nan"), ("--scene", "x")]
)
def test_a_bad_option_is_bad_input(physgate, option):
    assert physgate("check", *option)[0] == 2


def test_examples_never_replace_a_changed_file(physgate, examples):
    assert physgate("examples", examples)[0] == 0
    edit(examples / "arm.xml", "fixed arm", "my arm")
    status, _, error = physgate("examples", examples)
    assert status == 2 and "arm.xml" in error
    assert "my arm" in (examples / "arm.xml").read_text()
