"""What every output shows: the pull requests that count, their totals, their projects and the timeline."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from everyflop.apps.prwall.config import Config, Rules
from everyflop.apps.prwall.records import PullRequest, Status, plain_text
from everyflop.apps.prwall.snapshot import Snapshot

STATUS_NAMES: dict[Status, str] = {
    "in_review": "In review",
    "merged": "Merged",
    "draft": "Draft",
    "closed": "Closed unmerged",
}
MAX_BARS = 48


@dataclass(frozen=True)
class Entry:
    """`date` is when it merged or closed, or else when it was opened."""

    pull: PullRequest
    project: str
    status: Status
    ground: str | None
    date: datetime


@dataclass(frozen=True)
class Period:
    name: str
    merged: int
    in_review: int

    @property
    def total(self) -> int:
        return self.merged + self.in_review


@dataclass(frozen=True)
class Wall:
    """`entries` run from newest to oldest."""

    login: str
    title: str
    profile_url: str
    site_url: str | None
    read_at: datetime
    entries: list[Entry]

    @cached_property
    def upstream(self) -> list[Entry]:
        """The work that counts: merged or in review."""
        return [entry for entry in self.entries if entry.status in ("merged", "in_review")]

    @cached_property
    def totals(self) -> dict[str, int]:
        counts = Counter(entry.status for entry in self.entries)
        totals: dict[str, int] = {status: counts[status] for status in STATUS_NAMES}
        return totals | {"projects": len({entry.project for entry in self.upstream})}

    @property
    def summary(self) -> str:
        merged, in_review, projects = (self.totals[key] for key in ("merged", "in_review", "projects"))
        return f"{merged:,} merged and {in_review:,} in review, in {projects:,} project{'s' * (projects != 1)}"

    def by_project(self, status: Status) -> list[tuple[str, list[Entry]]]:
        """Largest project first."""
        groups = defaultdict(list)
        for entry in self.entries:
            if entry.status == status:
                groups[entry.project].append(entry)
        return sorted(groups.items(), key=lambda group: -len(group[1]))

    def timeline(self) -> list[Period]:
        """Months, quarters or years: the finest that fits in MAX_BARS. Quiet periods are kept."""
        if not self.upstream:
            return []
        months = [entry.date.year * 12 + entry.date.month - 1 for entry in self.upstream]
        first, last = min(months), max(months)
        step = next((step for step in (1, 3) if last // step - first // step < MAX_BARS), 12)
        counts = Counter((month // step, entry.status) for month, entry in zip(months, self.upstream, strict=True))
        return [
            Period(_period_name(index * step, step), counts[index, "merged"], counts[index, "in_review"])
            for index in range(first // step, last // step + 1)
        ]


def _period_name(months_since_year_zero: int, step: int) -> str:
    year, month = divmod(months_since_year_zero, 12)
    return {1: f"{datetime(year, month + 1, 1):%b %Y}", 3: f"Q{month // 3 + 1} {year}", 12: str(year)}[step]


def build_wall(snapshot: Snapshot, config: Config, web_url: str, site_url: str | None) -> Wall:
    rules = Rules(config, snapshot.login)
    entries = []
    for pull in snapshot.pull_requests:
        if verdict := rules.classify(pull):
            status, ground = verdict
            ended_at = (pull.merged_at or pull.closed_at) if status in ("merged", "closed") else None
            project = plain_text(rules.rule_for(pull.repository).name or pull.repository)
            entries.append(Entry(pull, project, status, ground, (ended_at or pull.created_at).astimezone(UTC)))
    entries.sort(key=lambda entry: (entry.date, entry.pull.id), reverse=True)
    is_app = snapshot.login.endswith("[bot]")
    return Wall(
        login=snapshot.login,
        title=plain_text(config.title or f"Upstream work by {snapshot.login}"),
        profile_url=f"{web_url}/{'apps/' * is_app}{snapshot.login.removesuffix('[bot]')}",
        site_url=site_url,
        read_at=snapshot.read_at,
        entries=entries,
    )
