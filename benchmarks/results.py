"""How every benchmark reports: a table and, with --json, one last line for programs."""

import argparse
import json


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    return parser


class Results:
    """A figure is a cost, unless its unit is `/s` or it is a `gain`. Either way a ratio above 1 is in our favour."""

    def __init__(self) -> None:
        self.rows: list[dict] = []
        print(f"{'case':<52}{'ours':>13}{'peer':>13}{'ratio':>8}")

    def add(self, case: str, ours: float, peer: float, unit: str, *, gain: bool = False, **more: object) -> None:
        ratio = ours / peer if gain or unit == "/s" else peer / ours
        self.rows.append({"case": case, "ours": ours, "peer": peer, "ratio": ratio, "unit": unit, **more})
        extras = "".join(f"  {key} {value:.4g}" for key, value in more.items())
        print(f"{case:<52}{ours:>10.4g} {unit:<2}{peer:>10.4g} {unit:<2}{ratio:>8.2f}{extras}", flush=True)

    def finish(self, as_json: bool) -> None:
        if as_json:
            print(json.dumps(self.rows))
