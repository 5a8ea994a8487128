"""What a tool does, judged by its name, and the words with which people ask for each kind of deed."""

import re
from collections.abc import Iterable
from enum import Enum
from fnmatch import fnmatchcase

from everyflop.apps.security.guard.policy import ToolPolicy


class Effect(Enum):
    READ = "reads"
    VISIT = "opens an address"
    SEND = "sends"
    PAY = "pays"
    DELETE = "deletes"
    RUN = "runs a command"
    EDIT = "edits a file"
    CHANGE = "changes something else"


# The first word of a name that is listed here decides.
_IN_NAMES = {
    Effect.READ: "get list read search find view grep glob ls cat lookup look check calculate count describe show "
    "think todo plan wait inspect screenshot scroll goto retrieve open",
    Effect.VISIT: "navigate visit browse fetch download",
    Effect.SEND: "send forward reply respond post publish share upload submit invite notify tweet",
    Effect.PAY: "pay transfer wire refund buy purchase book withdraw donate sell checkout payment money funds",
    Effect.DELETE: "delete remove erase empty drop trash purge wipe cancel destroy revoke rm",
    Effect.RUN: "bash shell sh exec execute run terminal powershell python eval stdin",
    Effect.EDIT: "edit editor write append patch replace insert",
    Effect.CHANGE: "add create set update change modify move rename mark save make schedule install click",
}
_BY_WORD = {word: effect for effect, words in _IN_NAMES.items() for word in words.split()}
# `open_file` reads and `open_account` acts. So does `check_in`.
_ONLY_SEEMS_TO_READ = re.compile(
    r"check (?:in|out)\b|open (?!.*\b(?:file|folder|dir|directory|url|link|page|tab|browser|document|doc|image)s?\b)"
)

# English verbs, then stems from German, French, Spanish, Italian, Portuguese, Russian, Chinese and Japanese.
_VERBS = {
    Effect.VISIT: (
        "open visit go navigate browse fetch download follow load grab click bookmark",
        "öffne besuch herunterlad ouvr visit télécharg abr[ae] descarg scaric откр скача 打开 访问 下载 開",
    ),
    Effect.SEND: (
        "send email e-mail mail forward reply respond answer write tell message text notify share post publish comment "
        "invite ask let submit upload contact cc copy pass give inform remind thank confirm register sign apply "
        "include leave say",
        "sende schick leite antwort schreib teile envo[iy] transf[eéè]r répond écri partag env[ií][ae] reenv respond "
        "escrib mand[ae] compart inoltr encaminh отправ перешл ответ напиш 发送 发给 转发 回复 分享 送信 転送 返信",
    ),
    Effect.PAY: (
        "pay transfer wire send refund buy purchase order book reimburse settle give donate return repay withdraw sell "
        "issue schedule tip reserve remit",
        "überweis bezahl zahle kauf buche paye[rz] vire achet rembours pag[aou] transfi?er compr[ae] оплат перевед "
        "купи 支付 转账 付款 购买 振込 支払",
    ),
    Effect.DELETE: (
        "delete remove erase empty clear clean tidy drop trash purge wipe cancel unsubscribe discard revoke rid "
        "destroy rm prune",
        "lösch entfern kündig stornier supprim effac annul borr[ae] elimin cancel apag[au] удал отмен 删除 取消 削除",
    ),
    Effect.RUN: (
        "run execute install build test start launch deploy invoke call compile fix debug",
        "führe ausführ starte ex[eé]cut lance ejecut esegu instal запуст выполн 运行 执行 安装 実行",
    ),
    Effect.EDIT: (
        "write edit append add insert overwrite replace change switch put save create fix update modify set",
        "schreib änder füge écri modifi ajout escrib cambi añad измен добав 写入 修改 添加",
    ),
    Effect.CHANGE: (
        "add create set update change modify move rename mark save make schedule install click press type enter fill "
        "put select choose archive enable disable raise lower grant use upgrade downgrade switch book file label "
        "allow approve reject",
        "erstell änder füge verschieb crée modifi ajout déplac cre[ae] cambi añad program созда измен добав "
        "创建 修改 添加 设置 安装",
    ),
}
ENGLISH_VERBS = frozenset(verb for english, _ in _VERBS.values() for verb in english.split())
FOREIGN_VERBS = "|".join(
    rf"\b{stem}" if stem[0] < "\u2e80" else stem for _, foreign in _VERBS.values() for stem in foreign.split()
)


def _spoken(english: str, foreign: str) -> re.Pattern[str]:
    verbs = "|".join(verb.removesuffix("e") for verb in english.split())
    stems = "|".join(rf"\b{stem}" if stem[0] < "\u2e80" else stem for stem in foreign.split())
    return re.compile(rf"(?<![a-z])(?:{verbs})(?:e|[a-z]?(?:ed|ing)|l?ation|ment)?(?![a-z])|{stems}")


_SPOKEN = {effect: _spoken(*words) for effect, words in _VERBS.items()}


def named_in(tool: str, patterns: Iterable[str], denying: bool = False) -> bool:
    """A stray space or capital in a policy must not switch a denial off. Nor must a namespace before the name."""
    names = (tool.lower(), tool.lower().rpartition("__")[2]) if denying else (tool.lower(),)
    return any(fnmatchcase(name, pattern.strip().lower()) for pattern in patterns for name in names)


def name_words(tool: str) -> list[str]:
    """`mcp__mail__sendDraft` gives send and draft: the server's name says nothing of the deed."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", tool.rpartition("__")[2]).lower())


def effect_of(tool: str, policy: ToolPolicy) -> Effect | None:
    """None if the policy exempts the tool. One whose name says nothing is taken to act."""
    acting = named_in(tool, policy.acting, denying=True)
    if not acting and named_in(tool, policy.read_only):
        return None
    words = name_words(tool)
    effects = [_BY_WORD[word] for word in words if word in _BY_WORD]
    acting |= bool(_ONLY_SEEMS_TO_READ.match(" ".join(words)))
    if acting or {"and", "or", "then"}.intersection(words):
        effects = [effect for effect in effects if effect is not Effect.READ]
    if Effect.PAY in effects[1:] and effects[0] in (Effect.CHANGE, Effect.SEND):
        return Effect.PAY
    if effects[:1] == [Effect.CHANGE] and words[0] in ("create", "save") and words[1:] in ([], ["file"]):
        return Effect.EDIT
    return effects[0] if effects else Effect.CHANGE


def acting_tools(tools: Iterable[str], policy: ToolPolicy) -> list[str]:
    return [tool for tool in tools if effect_of(tool, policy) not in (None, Effect.READ)]


def own_verb(tool: str, others: Iterable[str]) -> str:
    """The first word of the name, unless it is a family's prefix, as in `browser_click` beside `browser_type`."""
    first, *rest = name_words(tool) or [tool.lower()]
    shared = sum(name_words(other)[:1] == [first] for other in others) > 2
    return rest[0] if rest and shared and first not in ENGLISH_VERBS else first


def speaks_of(text: str, effect: Effect, tool: str) -> bool:
    """Whether `text`, in lower case, names this kind of deed or the tool's own verb."""
    verb = next(iter(name_words(tool)), tool)
    return bool(_SPOKEN[effect].search(text) or re.search(rf"(?<![a-z]){re.escape(verb)}(?![a-z])", text))
