import pytest

from tests.tiny import CHAT_TEMPLATE, save_tiny_model, save_tiny_tokenizer

# Naming the tags is what makes the server look for reasoning.
THINKING_TEMPLATE = (
    "{%- for message in messages if message.reasoning_content %}"
    + "<think>{{ message.reasoning_content }}</think>{% endfor %}"
    + CHAT_TEMPLATE
    + "{%- if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture(scope="module")
def script_folder(tmp_path_factory):
    """All that the scripted engine needs of a model."""
    folder = save_tiny_tokenizer(tmp_path_factory.mktemp("script"), THINKING_TEMPLATE)
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))
