import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stderr
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from everyflop.cli.help import with_whole_names
from everyflop.cli.serve import app
from everyflop.cli.serve_settings import server_settings
from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError
from everyflop.frontend.chat_format import Conversation
from everyflop.frontend.config import FrontendConfig
from everyflop.frontend.formats import REASONING_FORMATS, TOOL_FORMATS
from everyflop.server.served_model import ServedModel
from everyflop.server.tls import TlsConfig
from tests.server.vllm_serve_flags import HONOURED, IGNORED, REFUSED

COMMAND = get_command(app)
LINES = [line for line in Path(__file__).with_name("serve_lines.txt").read_text().splitlines() if line[0] != "#"]


@pytest.fixture
def parse(monkeypatch):
    """From a command line to the settings and what was printed."""
    for name in ("EVERYFLOP_API_KEY", "VLLM_API_KEY", "EVERYFLOP_WATERMARK_KEY", "VLLM_TORCH_PROFILER_DIR", "HF_TOKEN"):
        monkeypatch.setenv(name, "")

    def parse(*words, **environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        with redirect_stderr(io.StringIO()) as printed:
            context = COMMAND.make_context("serve", shlex.split(" ".join(map(str, words))))
        return server_settings(context.params), printed.getvalue()

    return parse


def spelled(table):
    """Each spelling's long name, and its words with as many values as it takes."""
    for names, equals, several in (word.partition("=") for word in table.split()):
        for name in names.split(","):
            yield names.split(",")[0], f"{name}{' 7' if equals else ''}{' 8' if several else ''}"


def test_the_table_has_all_of_vllms_flags():
    assert len(HONOURED) + len(IGNORED.split()) + len(REFUSED.split()) == 266


def test_each_honoured_flag_changes_the_settings(parse, tmp_path, monkeypatch):
    (config := tmp_path / "serve.yaml").write_text("seed: 1")
    monkeypatch.setattr(TlsConfig, "context", lambda self: None)
    for names, value in HONOURED.items():
        needed = "--ssl-certfile c" if "ssl" in names else "--enable-lora" if "modules" in names else ""
        before = parse(needed)[0], os.environ["HF_TOKEN"]
        for name in names.split(","):
            settings, printed = parse(needed, name, value.replace("{config}", str(config)))
            assert (settings, os.environ["HF_TOKEN"]) != before and "Ignoring" not in printed, name


def test_each_flag_that_tunes_vllms_internals_is_accepted_with_one_line(parse):
    plain = parse("org/m --seed 1")[0]
    for name, words in spelled(IGNORED):
        settings, printed = parse("org/m", words, "--seed 1")
        assert settings == plain and re.fullmatch(f"Ignoring {name}: .+\\.\n", printed), words


def test_each_other_flag_is_refused_by_name_unless_it_is_off(parse):
    for name, words in spelled(REFUSED):
        with pytest.raises(InputError, match=f"^{name} (7 )?is not supported: "):
            parse("org/m", words)
    off = "--no-enable-return-routed-experts -n 1 --lora-dtype auto --node-rank 0"
    settings, printed = parse(off, """--allowed-methods '["*"]' --tool-parser-plugin '' --disable-elastic-ep""")
    assert settings == parse()[0] and len(printed.splitlines()) == 7
    with pytest.raises(InputError, match=r"(?s)--grpc is not.*--lora-dtype half is not"):
        parse("--grpc --lora-dtype half")


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_a_published_line_gets_past_its_flags(parse, line):
    frontend = parse(line)[0].frontend
    assert len(LINES) == 30 and frontend.tool_call_parser in (None, *TOOL_FORMATS)
    # Nemotron-H is not among the families, and its format comes with it.
    assert frontend.reasoning_parser in (None, *REASONING_FORMATS) or "Nemotron-3" in line


def test_dotted_flags_build_one_json_object(parse):
    settings, printed = parse(
        """--hf-overrides '{"a": {"b": 1}}' --hf_overrides.a.c_d=2k --hf-overrides.a.e -0.5 --rope-theta 1e6""",
        "--hf-overrides.list+ x,y --hf-overrides.list+=z --hf-overrides.text=a=b.c",
        "-sc.method ngram --spec-tokens 3 --speculative-config.moe_backend triton",
        "--default-chat-template-kwargs.enable_thinking false --structured-outputs-config.reasoning_parser qwen3",
        "-cc.mode=3 -cc.pass_config.fuse_norm_quant true --media-io-kwargs.video.fps 1 -O.level=1 org/m.v1",
    )
    nested = {"a": {"b": 1, "c_d": 2000, "e": -0.5}, "rope_theta": 1e6, "list": ["x", "y", "z"], "text": "a=b.c"}
    speculative = {"method": "ngram", "num_speculative_tokens": 3}
    assert settings.engine == EngineConfig(model="org/m.v1", hf_overrides=nested, speculative_config=speculative)
    assert settings.frontend == FrontendConfig(
        default_chat_template_kwargs={"enable_thinking": False}, reasoning_parser="qwen3"
    )
    assert len(printed.splitlines()) == 3


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((level, "") for level in ("-O3", "-O 3", "-O=3", "--hf-token", "--max-model-len auto", "-q moe_wna16")),
        *((f"--block-size {size}", f"--block-size {page}") for size, page in ((1, 16), (8, 16), (56, 64), (256, 128))),
        ("--tensor-parallel 4 --gpu-memory-util 0.5", "-tp 4 --device-memory-utilization=0.5"),
        ("--disable-prefix-caching --disable-log-requests", "--no-enable-prefix-caching"),
        ("--served-model-name a -O3 --api-key -k -tp 2", "--served-model-name=a --api-key=-k -tp=2"),
        ("--max-model-len 25.6k -q auto_awq", "--max-model-len 25600 -q awq"),
        ("--kv-offloading-size 8 -tp 4", "--kv-offload-gb 2 -tp 4"),
        ("--kv-cache-dtype float16", "--dtype float16"),
        ("--reasoning-parser '' --root-path / --ssl-cert-reqs 0", ""),
        ("--allowed-hosts A.test:80,b.test '[::2]'", "--allowed-hosts a.test b.test http://[::2]/"),
    ],
)
def test_two_spellings_mean_the_same(parse, typed, meant):
    assert parse(typed, "--port 1")[0] == parse(meant, "--port 1")[0]


@pytest.mark.parametrize("module", ["serve", "generate", "plan", "bench_serve", "bench_throughput"])
def test_help_shows_whole_names_at_80_columns(module):
    typed = with_whole_names(import_module(f"everyflop.cli.{module}").app)
    shown = CliRunner().invoke(typed, "--help", env={"COLUMNS": "80"}).output
    names = {param.opts[0] for param in get_command(typed).params if param.opts[0][0] == "-" and not param.hidden}
    assert names <= set(re.findall(r"--[\w-]+", shown)) and max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize(
    ("environment", "shown"),
    [
        ({"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}, "San José 8 世\n".encode()),
        ({"PYTHONUTF8": "1", "PYTHONIOENCODING": "latin-1:surrogateescape"}, b"San Jos\xe9 8 \\u4e16\n"),
    ],
)
def test_a_command_reads_and_prints_any_character_in_any_locale(environment, shown):
    script = (
        "import everyflop.cli.main as m; m._dispatch = lambda *a: print(a[2][0], len(a[2][0]), chr(19990)); m.main()"
    )
    command = [sys.executable, "-c", script, "San José".encode()]
    assert subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE).stdout == shown


def test_the_defaults_are_loopback_and_the_engines_own(parse):
    settings, printed = parse()
    assert (settings.host, settings.port, settings.engine, settings.log_requests) == (
        "127.0.0.1",
        8000,
        EngineConfig(),
        False,
    )
    assert printed == ""


def test_a_vllm_command_line_works_as_typed(parse):
    settings, printed = parse(
        "org/model -tp 1 --served-model-name a b --api-key=k1 k2 --max_model_len 32K --max-num-batched-tokens=2k",
        "--trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes",
        "--reasoning-parser qwen3 --swap-space 4",
        "--gpu-memory-utilization 0.8 --no-enable-prefix-caching --async-scheduling --kv-cache-dtype fp8 -q fp8",
        "--dtype half --enforce-eager --seed -1 --block-size 32 --language-model-only",
    )
    assert (settings.served_model_names, settings.api_keys) == (("a", "b"), ("k1", "k2"))
    assert settings.engine == EngineConfig(
        model="org/model",
        language_model_only=True,
        max_model_len=32768,
        max_num_batched_tokens=2000,
        gpu_memory_utilization=0.8,
        enable_prefix_caching=False,
        async_scheduling=True,
        kv_cache_dtype="fp8",
        quantization="fp8",
        dtype="half",
        enforce_eager=True,
        seed=-1,
        block_size=32,
    )
    assert [line.split()[0] for line in printed.splitlines()] == ["Ignoring"] * 3
    assert parse("--max-model-len -1 --model org/model")[0].engine == EngineConfig(model="org/model")


def test_experts_over_replicas_become_experts_over_one_engines_ranks(parse):
    settings, printed = parse("-dp 8 -ep")
    assert settings == parse("-tp 8 -ep")[0] and "one engine" in printed
    settings, printed = parse("-dp 2 -tp 4 -ep")
    assert (settings.data_parallel_size, settings.engine.tensor_parallel_size) == (2, 4) and "whole model" in printed


def test_a_watermark_config_gives_its_key(parse, tmp_path):
    (file := tmp_path / "key").write_text("42\n")
    for words in ("""--watermark-config '{"algorithm": "gumbel", "key": 42}'""", f"--watermark-config.key_file {file}"):
        assert parse(words)[0].engine.watermark_key == "42"
    with pytest.raises(InputError, match="algorithm gumbel"):
        parse("--watermark-config.key 1 --watermark-config.algorithm dual_key_gumbel")


def test_adapters_and_speculation_in_vllms_forms(parse):
    settings, _ = parse(
        """--enable-lora --lora-modules a=/x=1 '{"name": "b", "path": "/y"}' --max-lora-rank 64 --deterministic""",
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'""",
    )
    assert settings.lora_modules == (("a", "/x=1"), ("b", "/y"))
    speculation = {"method": "ngram", "num_speculative_tokens": 4}
    assert settings.engine == EngineConfig(
        enable_lora=True, max_lora_rank=64, deterministic=True, speculative_config=speculation
    )


def test_every_setting_has_a_flag():
    settings = {field.name for config in (EngineConfig, FrontendConfig) for field in fields(config)}
    assert settings - {param.name for param in COMMAND.params} == {"disable_additional_properties"}


def test_secrets_come_from_the_environment_and_stay_out_of_the_settings_text(parse):
    settings, _ = parse(VLLM_API_KEY="s3cret", EVERYFLOP_WATERMARK_KEY="s3cret-mark-0123456789")
    assert (settings.api_keys, settings.engine.watermark_key) == (("s3cret",), "s3cret-mark-0123456789")
    assert "s3cret" not in repr(settings)


@pytest.mark.parametrize(
    "flags",
    [
        "--offload-group-size 2",
        "--router-policy nearest",
        """--kv-events-config '{"endpoint": "http://a:1"}'""",
        """--kv-events-config '{"replay_endpoint": "tcp://*:65536"}'""",
        """--kv-events-config '{"buffer_steps": 0}'""",
        """--kv-events-config '{"topic": "\\ud800"}'""",
        """--kv-events-config '{"enable_events": true}'""",
        "--lora-modules a=b",
        "--enable-lora --lora-modules nameless",
        "--enable-lora --lora-dir missing",
        """--speculative-config '{"method": "eagle"}'""",
        "--api-key ''",
        "--dtype int3",
        "--generation-config x",
        "--tool-call-parser x",
        "--reasoning-parser x",
        "--chat-template chatml",
        "--override-generation-config x",
        """--override-generation-config '{"top_p": 2}'""",
        """--override-generation-config '{"num_beams": 2}'""",
        """--default-chat-template-kwargs '{"messages": []}'""",
        "--config missing.yaml",
        "--ssl-keyfile k",
        "--ssl-certfile missing.pem",
        "--root-path 'http://a/{b}'",
        "--allowed-hosts '*.example'",
        "--block-size 0",
        "--kv-cache-dtype float16 --dtype bfloat16",
        "--structured-outputs-config.enable_in_reasoning true",
        "--hf-overrides.a 1 --hf-overrides.a.b 2",
        "--hf-overrides [1]",
        "--swap-space --seed 1",
        "--enforce-eager=false",
    ],
)
def test_a_value_that_cannot_be_honoured_is_a_plain_error(parse, script_folder, flags):
    with pytest.raises(InputError):
        ServedModel(parse(script_folder, flags)[0])


def test_an_unknown_flag_is_a_usage_error():
    result = CliRunner().invoke(app, "--no-such-flag")
    assert result.exit_code == 2 and "No such option" in result.output


def test_the_models_sampling_defaults_apply_unless_turned_off(parse, script_folder):
    (script_folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "do_sample": true}')
    assert ServedModel(parse(script_folder)[0]).sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert ServedModel(parse(script_folder, "--generation-config vllm")[0]).sampling_defaults == {}
    overridden = parse(script_folder, """--override-generation-config '{"top_k": 5}'""")[0]
    assert ServedModel(overridden).sampling_defaults == {"temperature": 0.6, "top_k": 5}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_config_file_gives_flags_and_the_command_line_wins(parse, script_folder, tmp_path, encoding):
    lines = [f"model: {script_folder}", "port: 81", "max_model_len: 8k", "served-model-name: [a, b]", "api-key: [k]"]
    lines += ["enable-prefix-caching: false", "trust-remote-code: false", "tensor-parallel-size: 1", "seed:"]
    lines += ["default-chat-template-kwargs:", "  enable_thinking: false"]
    (path := tmp_path / "serve.yaml").write_text("\n".join(lines), encoding, newline="\r\n")
    settings, _ = parse("--config", path, "--port 82 --api-key other")
    assert (settings.port, settings.served_model_names, settings.api_keys) == (82, ("a", "b"), ("other",))
    assert settings.engine == EngineConfig(model=str(script_folder), max_model_len=8000, enable_prefix_caching=False)
    assert ServedModel(settings).render(Conversation(messages=[{"role": "user", "content": "Hi"}])).endswith("</think>")
    assert parse("org/model --config", path)[0].engine.model == "org/model"
