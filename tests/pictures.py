"""Pictures for tests, and a front end that takes them without an engine."""

import base64
import io
import json

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from everyflop.core.config import EngineConfig
from everyflop.core.request import EngineInfo
from everyflop.frontend.config import FrontendConfig
from everyflop.frontend.frontend import Frontend
from tests.tiny import save_tiny_tokenizer

IMAGE_TOKENS = """<|vision_start|> <|image_pad|> <|vision_end|> <start_of_image> <image_soft_token> <end_of_image>
<|image> <|image|> <image|> [IMG] [IMG_BREAK] [IMG_END] <img> <IMG_CONTEXT> </img> <image> <fake_token_around_image>
<global-img>"""


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def image_part(image):
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else data_url(image)}}


def save_image_tokenizer(folder, config, preprocessor=None):
    """The tiny tokenizer with every family's image tokens, beside a config.json and a preprocessor_config.json."""
    save_tiny_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(IMAGE_TOKENS.split())
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor or {}))
    return folder


def seeing_frontend(model, context=8192, limit=None, **settings):
    frontend = Frontend(EngineConfig(model=str(model), limit_mm_per_prompt=limit), FrontendConfig(**settings))
    frontend.info = EngineInfo("", "cpu", "float32", 1 << 20, context, 1, 16, 1, (), False, takes_images=True)
    return frontend
