"""`everyflop federate`: train across sites without pooling their data."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from everyflop.apps.federated import require_dependencies
from everyflop.core.errors import InputError
from everyflop.support.extras import require_extra
from everyflop.support.files import write_atomically, write_json

app = typer.Typer(help="Train across sites without pooling data.", add_completion=False, no_args_is_help=True)

ConfigFile = Annotated[Path | None, typer.Argument(metavar="[CONFIG.toml]", help="Settings. Options override them.")]
Algorithm = Annotated[
    str | None, typer.Option(help="fedavg (default), fedprox, scaffold, fedadam, fedlora or central.")
]
Data = Annotated[str | None, typer.Option(help="digits (default), idx images, a CSV table or JSONL text.")]
TestData = Annotated[str | None, typer.Option(help="Held-out data. By default, a fifth of --data.")]
Label = Annotated[str | None, typer.Option(help="The table's column to predict.")]
Objective = Annotated[str | None, typer.Option(help="classification or regression. By default, as the label looks.")]
Classes = Annotated[str | None, typer.Option(help="Comma-separated. By default, those in the held-out data.")]
PublicData = Annotated[bool, typer.Option("--public-data", help="An experiment: charge no privacy budget to the rows.")]
Model = Annotated[str | None, typer.Option(help="mlp, linear, cnn, edges, file.py:function, or a language model.")]
Clients = Annotated[int | None, typer.Option(help="How many clients (default 10).")]
Rounds = Annotated[int | None, typer.Option(help="How many rounds (default 30).")]
Alpha = Annotated[float | None, typer.Option(help="Split classes by a Dirichlet law: the lower, the more skewed.")]
LearningRate = Annotated[float | None, typer.Option(help="The clients' learning rate.")]
Epsilon = Annotated[float | None, typer.Option(help="Train with differential privacy. The rows' total budget.")]
Delta = Annotated[float | None, typer.Option(help="The budget's delta (default 1e-5).")]
Seed = Annotated[int | None, typer.Option(help="Fixes the split, first weights and batches. Never the noise.")]
Seeds = Annotated[int, typer.Option(min=1, max=1000, help="Run seeds 0, 1, ... up to this many.")]
Out = Annotated[Path | None, typer.Option(help="The folder for results. By default, one under federated-runs/.")]
Json = Annotated[Path | None, typer.Option("--json", help="Also save the report here.")]
Wait = Annotated[float, typer.Option(min=1, help="Seconds to wait for the other side before giving up.")]

_SETTINGS = ("algorithm", "data", "test_data", "label", "model", "clients", "rounds", "alpha", "learning_rate", "seed")


def _overrides(options: dict[str, Any]) -> dict[str, Any]:
    """The settings among a command's arguments."""
    require_dependencies()
    privacy = {key: options[key] for key in ("epsilon", "delta") if options.get(key) is not None}
    classes = [name.strip() for name in (options.get("classes") or "").split(",") if name.strip()]
    given = {"privacy": privacy, "classes": classes} | {key: options.get(key) for key in ("objective", "public_data")}
    return {key: options.get(key) for key in _SETTINGS} | {key: value or None for key, value in given.items()}


def _config(options: dict[str, Any]) -> Any:
    from everyflop.apps.federated.config import load_config

    return load_config(options["config"], **_overrides(options))


def _save(report: dict[str, Any], path: Path | None) -> None:
    if path:
        write_json(path, report)


@app.command()
def run(
    config: ConfigFile = None,
    algorithm: Algorithm = None,
    data: Data = None,
    test_data: TestData = None,
    label: Label = None,
    objective: Objective = None,
    classes: Classes = None,
    model: Model = None,
    clients: Clients = None,
    rounds: Rounds = None,
    alpha: Alpha = None,
    learning_rate: LearningRate = None,
    epsilon: Epsilon = None,
    delta: Delta = None,
    public_data: PublicData = False,
    seed: Seed = None,
    out: Out = None,
    json_path: Json = None,
) -> None:
    """Train with every client in this process. The same command resumes a run that was stopped."""
    settings = _config(locals())
    from everyflop.apps.federated import display, simulation

    report = simulation.run(settings, out, progress=True)
    _save(report, json_path)
    display.print_run(report)


@app.command()
def compare(
    config: ConfigFile = None,
    algorithms: Annotated[
        str | None, typer.Option(help="Comma-separated. By default, the config's variants, or all.")
    ] = None,
    data: Data = None,
    test_data: TestData = None,
    label: Label = None,
    objective: Objective = None,
    classes: Classes = None,
    model: Model = None,
    clients: Clients = None,
    rounds: Rounds = None,
    alpha: Alpha = None,
    learning_rate: LearningRate = None,
    seeds: Seeds = 3,
    out: Annotated[Path, typer.Option(help="The folder for results.")] = Path("federated-runs/compare"),
    json_path: Json = None,
) -> None:
    """Run several algorithms, or the config's variants, over several seeds."""
    overrides = _overrides(locals())
    from everyflop.apps.federated import comparison, display

    variants = comparison.choose_variants(config, re.findall(r"[^\s,]+", algorithms or ""), overrides)
    report = comparison.compare(variants, list(range(seeds)), out, progress=True)
    _save(report, json_path)
    columns = {
        "final_accuracy": ("accuracy", ".2%"),
        "r2": ("R²", ".3f"),
        "auc": ("AUC", ".3f"),
        "deviation": ("deviation", ".2%"),
        "personal_accuracy": ("personal", ".2%"),
        "epsilon": ("epsilon", ".2f"),
        "failed_runs": ("failed runs", "d"),
    }
    display.print_table(report["variants"], columns)
    if any(row["epsilon"] for row in report["variants"]):
        print("Epsilon is each run's own. No model is kept, and nothing is charged to the rows' budget.")
    print(f"Saved comparison.json and comparison.png in {out}.")


@app.command()
def check(
    config: ConfigFile = None,
    data: Data = None,
    test_data: TestData = None,
    columns: Annotated[
        Path | None, typer.Option(help="The run's agreed columns: its columns.json, or its model.")
    ] = None,
    label: Label = None,
    objective: Objective = None,
    classes: Classes = None,
    save_columns: Annotated[Path | None, typer.Option(help="Write the run's columns here, to send to sites.")] = None,
) -> None:
    """Show how each column will be read, whether it fits the run, and what will leave this machine."""
    settings = _config(locals())
    from everyflop.apps.federated import check as checking
    from everyflop.apps.federated import display

    schema, findings = checking.check(settings, checking.read_columns(columns) if columns else None)
    display.print_findings(findings, checking.what_leaves(settings, findings.rows))
    if findings.problems:
        raise InputError(f"The data does not fit the run. {findings.problems[0]}")
    if save_columns:
        checking.write_columns(save_columns, schema)
    print(f"\nThe data fits the run.{f' Saved {save_columns}.' if save_columns else ''}")


@app.command()
def predict(
    saved: Annotated[Path, typer.Argument(metavar="MODEL", help="A model.safetensors, or its run's folder.")],
    examples: Annotated[Path, typer.Argument(metavar="DATA", help="A CSV table or idx images. It needs no labels.")],
    config: Annotated[Path | None, typer.Option(help="Settings that say how the table is written.")] = None,
    model: Annotated[str | None, typer.Option(help="For a model of your own, its file.py:function.")] = None,
    out: Annotated[Path | None, typer.Option(help="The CSV file to write. By default, standard output.")] = None,
) -> None:
    """Predict each example's class, with probabilities, or its amount."""
    settings = _config(locals())
    from everyflop.apps.federated.saved import apply_model

    if out and out.exists() and any(path.exists() and out.samefile(path) for path in (saved, examples)):
        raise InputError(f"--out would overwrite {out}, which is an input.")
    text = apply_model(saved, examples, None, settings).as_csv()
    if out:
        write_atomically(out, text)
    else:
        typer.echo(text.encode(), nl=False)


@app.command()
def leakage(
    config: ConfigFile = None,
    data: Data = None,
    model: Model = None,
    rounds: Rounds = None,
    learning_rate: LearningRate = None,
    images: Annotated[int, typer.Option(min=1, help="Images to rebuild, for each seed.")] = 8,
    batch: Annotated[int, typer.Option(min=1, max=256, help="Images in each update.")] = 1,
    steps: Annotated[int, typer.Option(min=1, help="Steps of each search.")] = 100,
    after_rounds: Annotated[int, typer.Option(min=0, help="Train this long before the update is taken.")] = 0,
    accuracy: Annotated[bool, typer.Option(help="Also train under each defence.")] = True,
    public_data: Annotated[
        bool, typer.Option("--public-data", help="The images may be shown: draw them, and not only their scores.")
    ] = False,
    seeds: Seeds = 1,
    out: Annotated[Path, typer.Option(help="The folder for results.")] = Path("federated-runs/leakage"),
    json_path: Json = None,
) -> None:
    """Rebuild training images from a client's update: undefended, pruned, with DP-SGD and with our defence."""
    settings = _config(locals())
    from everyflop.apps.federated import display
    from everyflop.apps.federated.leakage import Attack, measure_leakage

    attack = Attack(images, batch, steps, after_rounds)
    report = measure_leakage(settings, attack, list(range(seeds)), out, accuracy=accuracy, progress=True)
    _save(report, json_path)
    columns = {
        "ssim": ("SSIM", ".2f"),
        "worst_ssim": ("worst image", ".2f"),
        "stranger_ssim": ("other image of the class", ".2f"),
        "final_accuracy": ("accuracy", ".2%"),
    }
    display.print_table(report["defences"], columns)
    print(f"Saved leakage.json and leakage.png in {out}.")


@app.command()
def server(
    config: ConfigFile = None,
    algorithm: Algorithm = None,
    test_data: Annotated[
        str | None, typer.Option(help="The server's held-out data. It sets the run's columns.")
    ] = None,
    label: Label = None,
    objective: Objective = None,
    classes: Classes = None,
    clients: Clients = None,
    rounds: Rounds = None,
    seed: Seed = None,
    host: Annotated[str, typer.Option(help="Beyond loopback, TLS and node keys are required.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 9092,
    tls_cert: Annotated[Path | None, typer.Option(help="The server's certificate (PEM).")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key (PEM).")] = None,
    node_keys: Annotated[Path | None, typer.Option(help="A folder with NAME.pub for each client.")] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds that a client has for each answer.")] = 600,
    wait: Wait = 3600,
    out: Out = None,
    json_path: Json = None,
) -> None:
    """Coordinate a run across machines, on a Flower SuperLink."""
    settings = _config(locals())
    require_extra("federated", "flwr")
    from everyflop.apps.federated import display
    from everyflop.apps.federated.flower.server import ServerAccess, serve

    access = ServerAccess(host, port, tls_cert, tls_key, node_keys)
    report = serve(settings, access, out, timeout_s=timeout, wait_s=wait, say=display.say)
    _save(report, json_path)
    display.print_run(report)


@app.command()
def client(
    config: ConfigFile = None,
    server: Annotated[str, typer.Option(help="The server, as host:port.")] = "127.0.0.1:9092",
    data: Annotated[str | None, typer.Option(help="This site's data. It never leaves this machine.")] = None,
    label: Label = None,
    partition: Annotated[
        int | None, typer.Option(min=0, help="For a trial: use this client's share of --data.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Without --key, what the server calls this client.")] = None,
    tls_ca: Annotated[Path | None, typer.Option(help="The certificate that vouches for the server (PEM).")] = None,
    key: Annotated[Path | None, typer.Option(help="This client's private key (ECDSA, from ssh-keygen).")] = None,
    public_data: PublicData = False,
    wait: Wait = 3600,
    out: Out = None,
) -> None:
    """Train on this site's data for a server, on a Flower SuperNode."""
    settings = _config(locals())
    require_extra("federated", "flwr")
    from everyflop.apps.federated import display
    from everyflop.apps.federated.flower.node import ClientAccess, take_part
    from everyflop.apps.federated.flower.site import Site

    access = ClientAccess(server, tls_ca, key)
    if name and not re.fullmatch(r"[\w.-]{1,64}", name):
        raise InputError("--name takes up to 64 letters, digits, dots, dashes and underscores.")
    default_name = (
        re.sub(r"[^\w.-]", "-", Path(settings.data).stem)[:64] if partition is None else f"client-{partition}"
    )
    site = Site(settings, name or default_name, partition, out, display.say)
    print(f"The run is over. Saved {take_part(site, access, wait_s=wait, say=display.say)}.")
