"""What a drill can find, and the advice that goes with each finding."""

from enum import StrEnum
from typing import NamedTuple

import attrs


class Part(StrEnum):
    ROWS = "rows"
    BATCH = "batch contents"
    RANDOM = "random state"
    CALLBACK = "callback"
    VARIABLE = "variable"
    PARTS = "parts"
    WEIGHTS = "weights"
    LEARNING_RATE = "learning rate"
    EVALUATION = "evaluation"
    HISTORY = "history"


class Finding(NamedTuple):
    part: Part
    cause: str
    remedy: str


@attrs.frozen
class Difference:
    """The two runs part at *step*. *names* are callbacks, variables, parts or generators."""

    step: int
    finding: Finding
    names: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    """Those on which it differs, if there are several and the fingerprints tell."""


NO_RESUME_BEFORE = "No resume came before it, so two unbroken runs would differ too."

_EXPORT = 'Make it an orchestra.ExportableState, with this in the "attributes" of state().'
_USE_RNG = "Give the function a keyword-only `rng` parameter, and draw from that."

OTHER_ROWS = Finding(
    Part.ROWS,
    "The data has another order or length in each launch, or a filter goes by more than its row.",
    "Call orchestra.set_seed() first, sort listings and sets, and keep the clock out of filters.",
)
BATCH_VARIES = Finding(
    Part.BATCH,
    "The data or a transform reads the clock, an unseeded generator or a file that changes.",
    f"{_USE_RNG} Call orchestra.set_seed() before the data is made or split.",
)
BATCH_REMEMBERS = Finding(
    Part.BATCH,
    "A transform or a source remembers something, such as a counter.",
    f"{_USE_RNG} Send it what changes over time through a ds.Knob.",
)
OTHER_DRAWS = Finding(
    Part.RANDOM,
    "Something seeds a global generator anew, or draws from it by the clock or on a thread.",
    "Seed once, with orchestra.set_seed(), and give such code a generator of its own.",
)
NOT_EXPORTED = Finding(
    Part.CALLBACK, "The callback remembers something that no checkpoint holds.", _EXPORT
)
NOT_RESTORED = Finding(
    Part.CALLBACK,
    "The callback exports this, but a resume does not give it back.",
    "Export it under the attribute's own name, and leave restore_callback_states_from_checkpoint "
    "at None.",
)
CALLBACK_VARIES = Finding(
    Part.CALLBACK,
    "A callback goes by the clock, a generator of its own, or state that it keeps outside itself.",
    "Go by state.global_step, and keep state in attributes that an ExportableState exports. "
    "A timing may be logged under a name that ends in _runtime.",
)
UNSEEDED_MODEL = Finding(
    Part.WEIGHTS,
    "The model starts from other weights in each launch.",
    "Call orchestra.set_seed() before building it, and seed any generator of your own.",
)
MODEL_VARIES = Finding(
    Part.WEIGHTS,
    "The model draws from an unseeded generator of its own, or a kernel is not deterministic.",
    "Draw from the step's `rng` or the global generators, and set full_determinism=True.",
)
MODEL_REMEMBERS = Finding(
    Part.WEIGHTS,
    "The model or the optimiser has state that no checkpoint holds, such as a global.",
    "Draw from the step's `rng` or the global generators, and keep state in parameters or buffers.",
)
OTHER_RATE = Finding(
    Part.LEARNING_RATE,
    "The scheduler, or what else sets the rate, has state that no checkpoint holds.",
    "Put it in the scheduler's state_dict(), or work the rate out from the step.",
)
OTHER_METRICS = Finding(
    Part.EVALUATION,
    "The evaluation data or compute_metrics has state, or reads the clock or its own generator.",
    "Make both depend on their arguments alone. A timing's name has to end in _runtime.",
)
OTHER_ARGUMENTS = Finding(
    Part.HISTORY,
    "The resume had other arguments than its checkpoint.",
    "Keep the time out of the arguments, and give each call of train() its own output_dir.",
)
OTHER_EVENTS = Finding(
    Part.HISTORY,
    "Code outside the callbacks, such as a subscriber or a subclass of Trainer, has state.",
    "Move that state into a callback that is an orchestra.ExportableState.",
)
OTHER_CALLS = Finding(
    Part.HISTORY,
    "The script made this call of train() in only one of the runs.",
    "Make the same calls in every launch. Resuming a finished call takes no step.",
)
OTHER_RANKS = Finding(
    Part.WEIGHTS,
    "The script goes by the rank or the number of ranks, or else it varies from launch to launch.",
    "Keep both out of the seeds, the data, the loss and the callbacks' decisions, and set "
    "global_train_batch_size. A drill without --ranks finds what varies anyway.",
)

_ADD = "Put it among the parts, a number inside a dict."
_SEED = "Call orchestra.set_seed() first, and seed every generator of your own."

NOT_A_PART = Finding(
    Part.VARIABLE,
    "The loop remembers something that no checkpoint holds.",
    f"{_ADD} If it is there already, see that its state_dict() has all that changes.",
)
STARTS_OVER = Finding(
    Part.HISTORY,
    "The script's resume_from_checkpoint ignores the saves in its folder.",
    'Leave resume_from_checkpoint out. A LiveRun\'s default, "auto", starts afresh by itself.',
)
IN_OWN_LOOP = {
    BATCH_VARIES: BATCH_VARIES._replace(remedy=f"{_SEED} Keep the clock out of the data."),
    BATCH_REMEMBERS: BATCH_REMEMBERS._replace(
        remedy="Draw from the global generators, and work out the rest from the row and the epoch."
    ),
    UNSEEDED_MODEL: Finding(Part.PARTS, "A part starts from another state in each launch.", _SEED),
    MODEL_VARIES: Finding(
        Part.PARTS,
        "The loop reads the clock or an unseeded generator, or a kernel is not deterministic.",
        f"{_SEED} Keep timings out of the parts and the loss, and set full_determinism=True.",
    ),
    MODEL_REMEMBERS: Finding(
        Part.PARTS,
        "The loop depends on something that no checkpoint holds, such as a counter or a generator.",
        NOT_A_PART.remedy,
    ),
    OTHER_RATE: OTHER_RATE._replace(
        remedy="Put the scheduler among the parts, or work the rate out from run.state.global_step."
    ),
    OTHER_METRICS: Finding(
        Part.EVALUATION,
        "The evaluation reads the clock, or something that no checkpoint holds, such as an EMA.",
        f"{_ADD} A timing's name has to end in _runtime.",
    ),
    OTHER_ARGUMENTS: OTHER_ARGUMENTS._replace(
        remedy="Keep the time out of the arguments, and give each LiveRun its own output_dir."
    ),
    OTHER_EVENTS: Finding(
        Part.HISTORY,
        "What the loop logs, or when it ends, goes by the clock or by what no checkpoint holds.",
        f"{_ADD} A timing's name has to end in _runtime.",
    ),
    OTHER_CALLS: Finding(
        Part.HISTORY,
        "The script entered this LiveRun in only one of the runs.",
        "Enter the same ones in every launch. A finished one takes no step.",
    ),
}
"""What these findings mean where the loop is the user's own."""
