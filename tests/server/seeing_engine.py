"""The scripted engine with eyes: it answers with the sizes of the images that reached it."""

from dataclasses import replace

from tests.server.scripted_engine import ScriptedEngine, say, serve_with


class SeeingEngine(ScriptedEngine):
    def __init__(self, config):
        super().__init__(config)
        self.info = replace(self.info, takes_images=not config.language_model_only)

    def add(self, request):
        sizes = " ".join(f"{image.pixels.width}x{image.pixels.height}" for image in request.images or ())
        super().add(replace(request, prompt_token_ids=self.tokenizer.encode(say(sizes or "none"))))


if __name__ == "__main__":
    serve_with(f"{__spec__.name}:SeeingEngine")
