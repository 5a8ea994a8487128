import dataclasses

import msgspec
import pytest

from everyflop.apps.physgate.film import make_film
from everyflop.apps.physgate.report import write_report
from tests.apps.physgate.helpers import example


def test_contacts_tell_the_story_of_a_pick_and_place():
    _, touches = make_film(example("tabletop", "good_cube_to_tray"))
    by_parts = {frozenset(touch.parts): touch for touch in touches}
    grasp, landing = by_parts[frozenset(("the robot's left_finger", "red"))], by_parts[frozenset(("red", "tray"))]
    assert len(by_parts) == 3
    assert grasp.start < landing.start < landing.end


@pytest.mark.slow
def test_the_page_animates_the_failure_and_keeps_the_task_as_text(browser, tmp_path):
    trial, task = example("workbench", "bad_table_edge"), "</script><img src=x onerror=alert(1)> & 日本語"
    write_report(
        dataclasses.replace(trial, plan=msgspec.structs.replace(trial.plan, task=task)), None, tmp_path / "report.html"
    )
    page, problems, requests = browser.new_page(), [], []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())

    def picture():
        return page.evaluate("document.getElementById('view').toDataURL()")

    assert page.text_content("#task") == task
    assert "mallet topples" in page.text_content("h1") and "mallet" in page.text_content("#contacts")
    assert page.text_content("#clock") == f"{trial.verdict.failure.time:.2f} s"
    at_failure = picture()
    page.fill("#seek", "0")
    assert picture() != at_failure
    page.click("#play")
    page.locator("#clock").filter(has_not_text="0.00 s").wait_for()
    page.click("#failure")
    assert picture() == at_failure
    assert (problems, len(requests)) == ([], 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bad_keep_out", "bad_through_divider"])
def test_a_plan_that_never_reached_physics_has_a_page_too(browser, tmp_path, name):
    write_report(example("tabletop", name), None, tmp_path / "report.html")
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.goto((tmp_path / "report.html").as_uri())
    assert "not reached" in page.text_content("#gates") and page.text_content("#clock").endswith(" s")
    assert problems == []
