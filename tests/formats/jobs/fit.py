"""`hapi.Model.fit`, with a metric, both styles of callback and a dataset callback."""

import torch

import orchestra
import orchestra.dataset as ds
from orchestra import hapi
from tests.formats.jobs.parts import table


class Follow(ds.WaitedDSCallback):
    """Shifts the rows by the latest loss, which only the checkpoint knows after a resume."""

    shift = 0.0

    def sync_step_begin(self, train_context, ds_context):
        self.shift = float(train_context.original_args().net_outputs)


def train(*callbacks):
    orchestra.set_seed(2)
    rows, follow = table(12), Follow(step_size=3)
    data = ds.NumpySlicesDataset({"x": rows["x"], "y": (rows["labels"] > 0).astype("int64")})
    network = torch.nn.Linear(2, 2)
    model = hapi.Model(network)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    model.prepare(optimizer, torch.nn.CrossEntropyLoss(), hapi.Accuracy())
    model.fit(
        data.map(lambda x: x + follow.shift, callbacks=follow),
        data,
        batch_size=3,
        epochs=2,
        verbose=0,
        callbacks=[follow, hapi.EarlyStopping("acc", patience=3), *callbacks],
        output_dir="run",
        resume_from_checkpoint="auto",
    )
    return network.state_dict()
