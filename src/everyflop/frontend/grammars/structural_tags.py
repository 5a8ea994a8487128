"""vLLM's `structural_tag`, in its older form with `structures` and in XGrammar's with `format`, as Lark rules."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from everyflop.core.errors import RequestError
from everyflop.frontend.formats import GEMMA4, QWEN_TAGS
from everyflop.frontend.grammars.arguments import gemma_arguments, xml_arguments
from everyflop.frontend.grammars.lark import Lark, any_of, literal, text_without
from everyflop.frontend.grammars.schemas import FIELD, parse_object

Format = dict[str, Any]
_MAX_DEPTH, _MAX_STEPS, _MAX_REPEATS = 32, 8_192, 1_024
_UNSUPPORTED_FIELDS = ("max_tokens", "exclude_tokens")


class _Way(NamedTuple):
    """One way to go on: fixed text, and then a rule. Free text must know the fixed text that ends it."""

    text: str
    rule: str


_END = [_Way("", "")]


def structural_tag_rule(lark: Lark, tag: str | dict[str, Any], grammar_part: Callable[[str, str], str]) -> str:
    """`grammar_part` makes a rule of a regex or a grammar, given which of the two it is."""
    given = parse_object(tag, "structural_tag")
    if "format" not in given:
        tags = [
            {
                **one,
                "content": {"type": "json_schema", "json_schema": one.get("schema", one.get("structural_tag_schema"))},
            }
            for one in _list(given, "structures", dict)
        ]
        given = {"format": {"type": "triggered_tags", "triggers": given.get("triggers"), "tags": tags}}
    builder = _Builder(lark, grammar_part)
    return builder.rule(builder.ways(given["format"], _END))


def free_text_rule(lark: Lark, after_trigger: dict[str, str]) -> str:
    """Any text, in which each trigger is followed by its rule."""
    builder = _Builder(lark, lambda kind, text: "")
    return builder.rule(
        builder.triggered({}, [*after_trigger], [_Way(*one) for one in after_trigger.items()], True, _END)
    )


def _refuse(reason: str) -> NoReturn:
    raise RequestError(f"structural_tag: {reason}", FIELD)


def _field(one: Format, name: str, kind: type, default: Any = None) -> Any:
    value = default if one.get(name) is None else one[name]
    if not isinstance(value, kind):
        _refuse(f"{name} must be given, as a {kind.__name__}.")
    return value


def _list(one: Format, name: str, kind: type, required: bool = True) -> list[Any]:
    values = _field(one, name, list, None if required else [])
    if (required and not values) or not all(isinstance(value, kind) and value for value in values):
        _refuse(f"{name} must be a list of at least one {kind.__name__}, and none may be empty.")
    return values


class _Builder:
    """Works from the end back: each format is built together with the ways in which the output may go on after it."""

    def __init__(self, lark: Lark, grammar_part: Callable[[str, str], str]) -> None:
        self._lark, self._grammar_part = lark, grammar_part
        self._depth = self._steps = 0

    def rule(self, ways: list[_Way]) -> str:
        self._spend(sum(1 + len(way.text) // 1_024 for way in ways))
        bodies = [f"{self._lark.fixed(way.text)} {way.rule}".strip() for way in ways]
        return self._lark.rule(" | ".join(body or '""' for body in bodies)) if any(bodies) else ""

    def ways(self, one: Any, after: list[_Way]) -> list[_Way]:
        if not isinstance(one, dict):
            _refuse("each format must be an object with a type.")
        for name in _UNSUPPORTED_FIELDS:
            if one.get(name) not in (None, []):
                _refuse(f"{name} is not supported.")
        self._depth += 1
        self._spend(len(after))
        ways = list(dict.fromkeys(self._build(one.get("type", "tag"), one, after)))
        self._depth -= 1
        return ways

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS or self._depth > _MAX_DEPTH:
            _refuse(f"the limits are {_MAX_DEPTH} levels and about {_MAX_STEPS // 2:,} formats.")

    def _build(self, kind: Any, one: Format, after: list[_Way]) -> list[_Way]:
        match kind:
            case "const_string":
                return self._fixed(_field(one, "value", str), after)
            case "token":
                return self._edge(one, after)
            case "json_schema" | "qwen_xml_parameter":
                return self._then(self._arguments(one, one.get("style") or kind), after)
            case "regex" | "grammar":
                return self._then(
                    self._grammar_part(kind, _field(one, "pattern" if kind == "regex" else kind, str)), after
                )
            case "any_text":
                most = _field(one, "max_chars", int, -1)
                count = "*" if most < 0 else f"{{0,{most}}}"
                return self._free_text(_list(one, "excludes", str, required=False), after, after, count)
            case "sequence":
                for element in reversed(_list(one, "elements", dict)):
                    after = self.ways(element, after)
                return after
            case "or":
                return [way for element in _list(one, "elements", dict) for way in self.ways(element, after)]
            case "tag":
                ends = one["end"] if isinstance(one.get("end"), list) and one["end"] else [one.get("end")]
                closing = [way for end in ends for way in self._edge(end, after)]
                return self._edge(one.get("begin"), self.ways(one.get("content"), closing))
            case "optional":
                return [*self.ways(one.get("content"), after), *after]
            case "plus" | "star" | "repeat":
                least, most = (
                    (_field(one, "min", int), _field(one, "max", int)) if kind == "repeat" else (kind == "plus", -1)
                )
                return self._repeated(self.ways(one.get("content"), _END), "", int(least), most, after)
            case "tags_with_separator":
                tags = [way for tag in _list(one, "tags", dict) for way in self.ways(tag, _END)]
                least, most = int(bool(one.get("at_least_one"))), 1 if one.get("stop_after_first") else -1
                return self._repeated(tags, _field(one, "separator", str), least, most, after)
            case "triggered_tags":
                tags = [way for tag in _list(one, "tags", dict) for way in self.ways(tag, _END)]
                return self.triggered(one, _list(one, "triggers", str), tags, not one.get("stop_after_first"), after)
            case "dispatch":
                rules = _list(one, "rules", list)
                if not all(len(rule) == 2 and isinstance(rule[0], str) and rule[0] for rule in rules):
                    _refuse("each of rules must be a pattern and a format.")
                tags = [_Way(pattern, self.rule(self.ways(content, _END))) for pattern, content in rules]
                return self.triggered(one, [tag.text for tag in tags], tags, one.get("loop", True), after)
        _refuse(f"the format {kind!r:.40} is not supported.")

    def _fixed(self, text: str, after: list[_Way]) -> list[_Way]:
        return [_Way(text, self.rule(after))] if text else after

    def _then(self, rule: str, after: list[_Way]) -> list[_Way]:
        return [_Way("", f"{rule} {self.rule(after)}")]

    def _edge(self, edge: Any, after: list[_Way]) -> list[_Way]:
        """A tag's begin or end: text, or one token."""
        text = edge.get("token") if isinstance(edge, dict) else edge
        if type(text) is int and isinstance(edge, dict):
            return [_Way("", f"<[{text}]> {self.rule(after)}")]
        if not isinstance(text, str):
            _refuse("a tag needs a begin and an end, each a string or a token.")
        return self._fixed(text, after)

    def _arguments(self, one: Format, style: Any) -> str:
        schema = {} if one.get("json_schema") in (True, None) else _field(one, "json_schema", dict)
        if one.get("excludes"):
            _refuse("excludes is not supported within JSON.")
        if style in ("json", "json_schema"):
            return self._lark.json(schema)
        if style in ("qwen_xml", "qwen_xml_parameter"):
            return self._lark.rule(xml_arguments(self._lark, schema, QWEN_TAGS))
        if style == "gemma":
            return gemma_arguments(self._lark, schema, GEMMA4.quote)
        _refuse(f"the style {style!r:.40} is not supported.")

    def _repeated(self, once: list[_Way], separator: str, least: int, most: int, after: list[_Way]) -> list[_Way]:
        if not 0 <= least <= _MAX_REPEATS or not (most == -1 or least <= most <= _MAX_REPEATS):
            _refuse(f"a repeat needs 0 <= min <= max <= {_MAX_REPEATS:,}, or a max of -1.")
        again = self._lark.rule(f"{self._lark.fixed(separator)} {self.rule(once)}")
        more = "" if most == 1 else f"{again}{{{max(0, least - 1)},{'' if most < 0 else most - 1}}}"
        rest = f"{more} {self.rule(after)}"
        return [*(_Way(way.text, f"{way.rule} {rest}") for way in once if most), *(() if least else after)]

    def triggered(
        self, one: Format, triggers: list[str], tags: list[_Way], loops: bool, after: list[_Way]
    ) -> list[_Way]:
        self._spend(len(tags) * len(triggers) // 64)
        if stray := next((tag for tag in tags if not tag.text.startswith(tuple(triggers))), None):
            _refuse(f"no trigger is the start of the tag {stray.text!r:.80}.")
        stops = [*triggers, *_list(one, "excludes", str, required=False)]
        tagged, ending = (self.rule(self._free_text(stops, ways, after)) for ways in (tags, after))
        rest = f"{tagged}* {ending}" if loops else self.rule(after)
        if one.get("at_least_one"):
            return [_Way(tag.text, f"{tag.rule} {rest}") for tag in tags]
        return [_Way("", rest if loops else self._lark.rule(f"{tagged} {rest} | {ending}"))]

    def _free_text(self, excluded: list[str], ways: list[_Way], after: list[_Way], count: str = "*") -> list[_Way]:
        """Text that has nothing excluded, nor what ends it, and then one of `ways`."""
        lark, stops = self._lark, [*excluded, *(way.text for way in after if way.text)]
        self._spend(len(ways) * len(stops) // 16 + sum(map(len, stops)) // 64)
        free = lark.terminal(text_without(*stops, count=count))
        # Text must end where a stop first appears, or two readings of the output would stay open.
        overrun = lark.terminal(f"/(?s:.*){any_of(stops)}(?s:.+)/")
        found = []
        for way in ways:
            if not way.text and way.rule and not way.rule.startswith("<["):
                _refuse("free text must be followed by fixed text or by the end of the output.")
            found.append(f"{self._text_through(free, overrun, stops, way.text) if way.text else free} {way.rule}")
        # Some markers are text to the user, but tokens of their own to the grammar.
        spelled = "\0".join(stops)
        markers = [one for one in lark.text_markers if one not in spelled and not one.startswith(tuple(stops))]
        before = f"({free} {lark.rule(' | '.join(map(lark.fixed, markers)))})*" if markers and count == "*" else ""
        return [_Way("", f"{before} {lark.rule(' | '.join(found))}")]

    def _text_through(self, free: str, overrun: str, stops: list[str], text: str) -> str:
        lark, first = self._lark, self._lark.split(text)[0]
        if lark.is_token(first):
            return f"{free} {lark.fixed(text)}"
        stop = min((one for one in (*stops, first) if first.startswith(one)), key=len)
        return f"{lark.terminal(f'({free} {literal(stop)}) & ~{overrun}')} {lark.fixed(text[len(stop) :])}"
