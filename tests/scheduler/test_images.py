"""Images through the real step loop, with a pretend tower whose every row says where it came from."""

import random
from dataclasses import replace

import numpy as np
import pytest

from everyflop.core.errors import RequestError
from everyflop.core.image_steps import ImageLimits
from everyflop.core.images import ImagePixels, PromptImage
from everyflop.core.limits import Limits
from everyflop.core.request import Request
from everyflop.core.sampling import SamplingParams
from everyflop.engine.cache_recorder import CacheRecorder
from everyflop.speculation.policy import DraftPolicy
from tests.scheduler import simulation
from tests.scheduler.simulation import VOCABULARY, PretendRunner, Simulation, solo_run
from tests.scheduler.test_scheduler import KINDS, random_limits

PLACEHOLDER = 7
TOWER = ImageLimits(
    token_side=1,
    patches_per_token=1,
    tile_side=None,
    longest_side=99,
    layers=3,
    patch_cost=1.0,
    pair_cost=0.0,
    cache_tokens=8,
)


class Embedding(tuple):
    """Stands in a context for an image's token. The host sees only the placeholder there."""

    __hash__ = tuple.__hash__

    def __eq__(self, other):
        return other == PLACEHOLDER if isinstance(other, int) else tuple.__eq__(self, other)


def seen_prompt(request):
    tokens = list(request.prompt_token_ids)
    for image in request.images or ():
        places = [place for start, count in image.spans for place in range(start, start + count)]
        for index, place in enumerate(places):
            tokens[place] = Embedding((image.pixels.digest, index, request.adapter))
    return tokens


def rotary_positions(request, length):
    """[text, row, column] for each token, as the paper has them."""
    starts, positions, at = {image.spans[0][0]: image.pixels for image in request.images or ()}, [], 0
    while len(positions) < length:
        if pixels := starts.get(len(positions)):
            positions += [[at, at + row, at + column] for row in range(pixels.height) for column in range(pixels.width)]
        else:
            positions.append([at] * 3)
        at = max(positions[-1]) + 1
    return positions


class SeeingRunner(PretendRunner):
    def __init__(self, limits):
        super().__init__(limits)
        self.cache, self.requests, self.layers_run = {}, {}, []

    def state_writes(self, seated):
        self.requests |= {sequence.request_index: sequence.request for sequence in seated}
        return {sequence.request_index: seen_prompt(sequence.request) for sequence in seated}

    def encode(self, work):
        self.layers_run.append(sum(each.layers for each in work))
        for each in work:
            if each.pixels:
                self.image, self.adapter = each, self.adapters[each.lora_index]
                self.layers_left = -(-each.pixels.tiles // each.tiles_at_once) * self.limits.images.layers
                self.cache |= dict.fromkeys(each.rows.tolist())
            self.layers_left -= each.layers
            assert self.layers_left >= 0 and self.adapters[self.image.lora_index] == self.adapter
            if self.layers_left == 0:
                for index, row in enumerate(self.image.rows.tolist()):
                    self.cache[row] = Embedding((self.image.pixels.digest, index, self.adapter))

    def launch(self, plan, batch):
        tower, images = self.limits.images, plan.images
        shown = (
            {token: rest for token, *rest in zip(*(part.tolist() for part in images), strict=True)} if images else {}
        )
        for token, (index, position) in enumerate(zip(plan.token_requests, plan.positions.tolist(), strict=True)):
            request, (row, grid, ahead) = self.requests[index], shown.get(token, (None, (0, 0), 0))
            prompt = seen_prompt(request)
            is_image = position < len(prompt) and isinstance(prompt[position], Embedding)
            assert self.cache[row] == prompt[position] if is_image else row is None
            at = position + (0 if plan.rotation_offsets is None else plan.rotation_offsets[token])
            expected = rotary_positions(request, position + 1)[position] if tower.grid_positions else [position] * 3
            assert [at, at + grid[0], at + grid[1]] == expected
            if is_image and tower.bidirectional:
                assert position + ahead + 1 in [sum(span) for image in request.images for span in image.spans]
                assert plan.token_requests[token + ahead] == index
        return super().launch(plan, batch)


@pytest.fixture(autouse=True)
def seeing(monkeypatch):
    monkeypatch.setattr(simulation, "PretendRunner", SeeingRunner)


def pixels(shade, tiles, height, width):
    return ImagePixels.of(np.full((tiles, height, width, 3), shade, np.uint8), (0, 0, 0), (1, 1, 1))


def request_of(number, pieces, max_tokens=1, **options):
    """A piece is a token or an image. Tiles are parted by a token."""
    tokens, images = [], []
    for piece in pieces:
        if isinstance(piece, int):
            tokens.append(piece)
            continue
        images.append(PromptImage(piece, []))
        for tile in range(piece.tiles):
            tokens += [1] * (tile > 0)
            images[-1].spans.append((len(tokens), piece.height * piece.width))
            tokens += [PLACEHOLDER] * (piece.height * piece.width)
    return Request(number, tokens, SamplingParams(max_tokens=max_tokens, ignore_eos=True), images=images, **options)


def run_random_traffic(kind, seed, monkeypatch):
    rng = random.Random(f"{kind}{seed}")
    grid = rng.random() < 0.4
    tower = replace(TOWER, patch_cost=rng.choice([0.1, 1, 9]), cache_tokens=rng.choice([8, 12, 99]))
    limits = random_limits(rng, kind)
    limits = replace(limits, images=replace(tower, grid_positions=grid, bidirectional=not grid and rng.random() < 0.6))
    world = Simulation(limits, overlap=rng.random() < 0.8)
    shapes = [(1, 2, 3), (1, 4, 2), (1, 1, 1) if grid else (3, 1, 2)]
    pictures = [pixels(shade, *shape) for shade in range(2) for shape in shapes]
    pieces = [*pictures, *range(VOCABULARY // 2)]
    stem = rng.choices(pieces, k=2)
    arrivals = [
        request_of(number, stem[: rng.randint(0, 2)] + rng.choices(pieces, k=rng.randint(1, 3)), rng.randint(1, 20))
        for number in range(16)
    ]
    for request in arrivals:
        request.adapter, request.priority = rng.choice([None, None, "a", "b", "c"]), rng.randint(-1, 1)
    expected = {each.id: solo_run(replace(each, prompt_token_ids=seen_prompt(each)), 48) for each in arrivals}
    monkeypatch.setattr(
        DraftPolicy, "__call__", lambda _, indices, room: np.array([rng.randint(0, 3) for _ in indices])
    )
    scheduler, aborted = world.scheduler, set()
    for _ in range(5000):
        while arrivals and rng.random() < 0.3:
            world.add(arrivals.pop(0))
        if scheduler.sequences and rng.random() < 0.02:
            aborted.add(key := rng.choice(list(scheduler.sequences)))
            world.loop.abort(key)
        if rng.random() < 0.02:
            rng.choice([scheduler.cache.forget_prefixes, scheduler.images.forget])()
        world.step()
        if not arrivals and not world.loop.has_work:
            break
    assert set(world.finished) | aborted == expected.keys()
    assert all(world.written[key] == expected[key] for key in world.finished)
    assert not scheduler.adapters.in_use and not scheduler.images.layouts


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_every_token_gets_its_own_embedding_and_position_under_any_traffic(kind, seed, monkeypatch):
    run_random_traffic(kind, seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_much_more_traffic_with_images(kind, monkeypatch):
    for seed in range(6, 30):
        run_random_traffic(kind, seed, monkeypatch)


def simulate(**tower):
    return Simulation(Limits(4, 20, 64, 64, 4, images=replace(TOWER, **tower)), overlap=False)


def test_a_costly_image_is_encoded_within_the_budget_while_a_stream_goes_on():
    world = simulate(layers=12)
    world.add(request_of(0, [1, 2], max_tokens=30))
    world.step()
    world.add(request_of(1, [3, pixels(0, 1, 2, 4), 4]))
    for step in range(2, 12):
        world.step()
        assert len(world.written[0]) == step
    assert world.runner.layers_run == [2] * 6 and world.finished == [1]


def test_an_image_is_encoded_once_for_each_salt():
    world, picture = simulate(cache_tokens=99), pixels(0, 1, 2, 2)
    for number, salt in enumerate([None, None, "x", "x"]):
        world.add(request_of(number, [number, picture, 4], cache_salt=salt))
    while world.loop.has_work:
        world.step()
    assert world.scheduler.images.encoded == 2


def test_cache_events_name_the_images_in_each_page():
    world, picture = simulate(), pixels(0, 1, 2, 2)
    world.scheduler.cache.pages.listener = recorder = CacheRecorder()
    world.add(request_of(0, [1, 2, 3, 4, 5, picture, 1, 2, 3, 4, 5, 6, 7]))
    while world.loop.has_work:
        world.step()
    name = picture.digest.hex()
    assert [page for event in recorder.take() for page in event.images] == [[], [(name, 1)], [(name, -3)], []]


@pytest.mark.parametrize("spans", [[], [(1, 3)], [(3, 4)], [(-1, 4)], [(2, 2), (1, 2)], [(1, 5), (6, -1)]])
def test_placeholders_that_do_not_match_their_image_are_refused(spans):
    world, request = simulate(), request_of(0, [1, pixels(0, 1, 2, 2), 2])
    request.images[0].spans[:] = spans
    with pytest.raises(RequestError, match=r"Image 1 .*placeholders"):
        world.add(request)
    assert not world.loop.has_work
