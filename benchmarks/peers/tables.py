"""Writes results as Markdown."""

import statistics


def heading(report):
    machine = report["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"# Orchestra and its peers\n\nRounds: {report['rounds']}. {machine['cores']} cores, "
        f"{machine['platform']}, Python {machine['python']}.\n{versions}.\n"
    )


def figures(name, result):
    rows = [
        [contender, each["role"], *_median_and_range(each["median"], each["figures"])]
        if not each["problem"]
        else [contender, each["role"], each["problem"], ""]
        for contender, each in result["contenders"].items()
    ]
    details = [each["details"] for each in result["contenders"].values()]
    names = list(dict.fromkeys(name for each in details for name in each))
    for row, each in zip(rows, details, strict=True):
        row += [_number(statistics.median(each[name])) if name in each else "" for name in names]
    table = _table(["Contender", "Role", f"Median, {result['unit']}", "Range", *names], rows)
    work = ", ".join(f"{what}: {value}" for what, value in result["work"].items())
    return f"## {name}\n\n{result['description'].strip()}\n\n{table}\nChecked: {work}.\n"


def targets(results):
    rows = [
        [name, result["unit"], verdict["subject"], *_verdict_cells(verdict)]
        for name, result in results.items()
        for verdict in result["targets"]
    ]
    columns = ["Workload", "Unit", "Of", "Over", "Ratio", "Range", "Target", "Met"]
    return f"## Targets\n\n{_table(columns, rows)}"


def _verdict_cells(verdict):
    rival = verdict["rival"] + (", the best peer" if verdict["is_best_of_several"] else "")
    bound = f"{'≥' if verdict['higher_is_better'] else '≤'} {verdict['bound']:g}"
    if verdict["problem"]:
        return [rival, "", "", bound, f"unknown: {verdict['problem']}"]
    ratio = _median_and_range(verdict["median"], verdict["ratios"])
    return [rival, *ratio, bound, "yes" if verdict["met"] else "**no**"]


def _median_and_range(median, values):
    return _number(median), f"{_number(min(values))} to {_number(max(values))}"


def _number(value):
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:#.3g}"


def _table(columns, rows):
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in [columns, *rows]]
    header, *body = [f"| {line} |\n" for line in lines]
    return "".join([header, "|---" * len(columns) + "|\n", *body])
