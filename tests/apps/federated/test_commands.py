import csv
import json

import pytest
from sklearn import metrics
from typer.testing import CliRunner

from everyflop.apps.federated import predict
from everyflop.apps.federated.command import app
from everyflop.core.errors import InputError
from tests.apps.federated.helpers import changed, visits, write_blobs, write_table

PNG = b"\x89PNG"


@pytest.fixture
def federate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(command):
        result = CliRunner().invoke(app, [*command.split(), "--json", "report.json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads((tmp_path / "report.json").read_text()), result.stdout

    return invoke


@pytest.mark.slow
def test_with_no_arguments_it_learns_the_digits(federate, tmp_path):
    report, output = federate("run")
    assert report["final_accuracy"] > 0.95 and len(report["rounds"]) == 30
    assert f"{report['final_accuracy']:.2%}" in output
    assert (tmp_path / report["folder"] / "curves.png").read_bytes().startswith(PNG)


@pytest.mark.slow
def test_a_table_trains_privately_from_a_config_in_another_folder_and_then_predicts(federate, tmp_path):
    (tmp_path / "study").mkdir()
    rows = "".join(f"{n};{'sick' if n % 2 else 'well'};{37 + 3 * (n % 2)},{n % 10}\n" for n in range(100))
    (tmp_path / "study/visits.csv").write_text("id;State;Fever\n" + rows)
    (tmp_path / "study/run.toml").write_text(
        'data = "visits.csv"\nlabel = "state"\nignore_columns = ["id"]\nrounds = 9\n[privacy]\nnoise_multiplier = 1.0\n'
    )
    report, output = federate("run study/run.toml --clients 2 --rounds 5 --epsilon 30 --seed 1")
    assert len(report["rounds"]) == 5 and report["final_accuracy"] == 1
    assert not report["seeded_noise"] and "Spent epsilon" in output and "AUC 1.000" in output
    (tmp_path / "new.csv").write_text("name,fever\nx,40.5\ny,36.9\n")
    assert predict(report["model"], tmp_path / "new.csv") == ["sick", "well"]


@pytest.mark.slow
def test_compare_runs_each_variant_with_each_seed(federate, tmp_path):
    write_blobs(tmp_path / "blobs")
    (tmp_path / "c.toml").write_text('clients = 2\n[variants]\nfrozen = { learning_rate = 1e-9 }\n"[b]" = {}\n')
    report, output = federate("compare c.toml --data blobs --rounds 3 --seeds 2")
    frozen, usual = report["variants"]
    assert len(usual["accuracies"]) == 2 and frozen["final_accuracy"] < 0.7 < usual["final_accuracy"]
    assert "[b]" in output


@pytest.mark.slow
def test_leakage_shows_four_defences(federate, tmp_path):
    report, _ = federate("leakage --images 1 --steps 20 --rounds 2 --out shown")
    rows = {row["name"]: row for row in report["defences"]}
    assert list(rows) == ["undefended", "pruned", "DP-SGD", "selective"]
    assert rows["undefended"]["ssim"] > 0.99 > rows["selective"]["ssim"]
    assert rows["undefended"]["final_accuracy"] > 0.5 and rows["DP-SGD"]["epsilon"] <= 8
    assert (tmp_path / "shown/leakage.png").read_bytes().startswith(PNG)


def invoke(command):
    return CliRunner().invoke(app, command.split())


def test_check_shows_each_column_and_every_one_that_does_not_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "held-out.csv", visits(60))
    assert invoke("check --test-data held-out.csv --label outcome --save-columns run.json").exit_code == 0
    rows = [{"Name": f"Person {n}", **dict(reversed(row.items()))} for n, row in enumerate(visits(47, seed=1))]
    write_table(tmp_path / "north.csv", changed(rows, "smoker", lambda cell: cell[0].upper()), ";")
    result = invoke("check --data north.csv --columns run.json")
    shown, smokers = " ".join(result.stdout.split()), sum(row["smoker"] == "ja" for row in rows)
    assert result.exit_code == 0 and "smoker yes or no" in shown and f"yes ({smokers})" in shown
    assert "name left out it identifies rows" in shown and "rounded to 50" in shown and ", masked" in shown

    write_table(tmp_path / "north.csv", changed(changed(rows, "ward", str.__len__), "age", lambda age: int(age) * 12))
    result = invoke("check --data north.csv --columns run.json")
    shown = " ".join(result.stdout.split())
    assert isinstance(result.exception, InputError) and "age does not fit" in shown and "ward does not fit" in shown


@pytest.mark.parametrize("label", ["outcome", "marker"])
def test_predict_writes_what_gives_the_reported_scores(federate, tmp_path, no_plots, label):
    held_out = changed(visits(60, seed=1), "outcome", lambda cell: cell.replace("sick", "=sick"))
    write_table(tmp_path / "held-out.csv", held_out)
    write_table(tmp_path / "visits.csv", changed(visits(100), "outcome", lambda cell: cell.replace("sick", "=sick")))
    report, _ = federate(f"run --data visits.csv --test-data held-out.csv --label {label} --clients 1 --rounds 8")
    assert invoke(f"predict {report['folder']} held-out.csv --out answers.csv").exit_code == 0
    answers = list(csv.DictReader((tmp_path / "answers.csv").read_text().splitlines()))
    assert [int(row["line"]) for row in answers] == list(range(2, 62))
    truth, guesses = [row[label] for row in held_out], [row["prediction"] for row in answers]
    if label == "marker":
        truth, guesses = list(map(float, truth)), list(map(float, guesses))
        assert report["metrics"]["r2"] == pytest.approx(metrics.r2_score(truth, guesses), abs=1e-3)
        assert report["metrics"]["mae"] == pytest.approx(metrics.mean_absolute_error(truth, guesses), rel=5e-3)
        assert report["metrics"]["r2"] > 0.1 and report["classes"] is None
    else:
        assert set(guesses) == {"'=sick", "well"}
        recall = metrics.recall_score(truth, [guess.lstrip("'") for guess in guesses], average=None)
        assert list(report["metrics"]["recall"].values()) == pytest.approx(recall, abs=1e-3)
        area = metrics.roc_auc_score([cell == "well" for cell in truth], [float(row["p(well)"]) for row in answers])
        assert report["metrics"]["auc"] == pytest.approx(area, abs=2e-3)


@pytest.mark.slow
def test_leakage_draws_images_only_if_they_are_public(tmp_path, monkeypatch):
    write_blobs(tmp_path / "blobs")
    monkeypatch.chdir(tmp_path)
    shown = []
    monkeypatch.setattr("matplotlib.axes.Axes.imshow", lambda _, image, **style: shown.append(image))
    command = "leakage --data blobs --images 1 --steps 1 --no-accuracy --out ."
    assert invoke(command).exit_code == 0 and (tmp_path / "leakage.png").exists() and not shown
    assert invoke(f"{command} --public-data").exit_code == 0 and shown
