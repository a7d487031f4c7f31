"""What a stage of gpu-check found, and the tables that are made of it."""

from dataclasses import dataclass, field


@dataclass
class Result:
    detail: str = ""
    figures: dict[str, str] = field(default_factory=dict)  # by what was measured
    table: str = ""  # a whole one of its own, in Markdown

    def text(self) -> str:
        figures = [f"{name}: {value}" for name, value in self.figures.items()]
        return "\n".join(part.rstrip() for part in (self.detail, *figures, self.table) if part)


def markdown(hardware: str, command: str, results: dict[str, Result]) -> str:
    """A section for docs/performance.md, from the stages that passed; empty if they measured nothing."""
    rows = [
        f"| {stage} | {name} | {value} |"
        for stage, result in results.items()
        for name, value in result.figures.items()
    ]
    tables = ["\n".join(["| Work | Measure | Figure |", "|---|---|--:|", *rows])] if rows else []
    tables += [result.table.strip() for result in results.values() if result.table]
    return "\n\n".join([f"## On {hardware}", f"    {command}", *tables]) + "\n\n" if tables else ""
