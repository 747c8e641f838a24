"""Decides whether a target is met."""

import statistics


def judge(target, results):
    """Compare within each round, since a machine's speed drifts between them."""
    higher_is_better = target.at_least is not None
    verdict = {
        "subject": target.subject,
        "rival": ", ".join(target.rivals),
        "is_best_of_several": False,
        "bound": target.at_least if higher_is_better else target.at_most,
        "higher_is_better": higher_is_better,
        "ratios": [],
        "median": None,
        "met": None,
        "problem": None,
    }
    if absent := [name for name in [target.subject, *target.rivals] if results[name]["problem"]]:
        return verdict | {"problem": f"no figure for {', '.join(absent)}"}

    best = max if higher_is_better else min
    rival = best(target.rivals, key=lambda name: results[name]["median"])
    ours, theirs = results[target.subject]["figures"], results[rival]["figures"]
    if min(theirs) <= 0:  # an overhead is a difference, which noise can push below zero
        return verdict | {"problem": f"{rival} measured {min(theirs):.3g}"}

    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    median = statistics.median(ratios)
    return verdict | {
        "rival": rival,
        "is_best_of_several": len(target.rivals) > 1,
        "ratios": ratios,
        "median": median,
        "met": median >= target.at_least if higher_is_better else median <= target.at_most,
    }
