"""`Trainer(polynomial, backend="polynomial")` fits a `numpy.polynomial.Polynomial`."""

import numpy as np

import orchestra


@orchestra.register_backend("polynomial")
class PolynomialBackend(orchestra.Backend):
    single_precision = False

    def __init__(self, model):
        self.model = model
        self.gradient = 0.0

    def default_optimizer(self, args):
        return orchestra.AdamW(self.weights(), args.learning_rate, weight_decay=args.weight_decay)

    def begin_training(self, optimizer, seed, *, resuming):
        self.optimizer = optimizer
        self.clear_gradients()

    def accumulate(self, batch, share):
        errors = self.model(batch["x"]) - batch["labels"]
        powers = np.polynomial.polynomial.polyvander(batch["x"], self.model.degree())
        self.gradient = self.gradient + share * 2 * errors @ powers / len(errors)
        return float(np.mean(errors**2))

    def gradient_norm(self):
        return float(np.linalg.norm(self.gradient))

    def clip(self, max_norm):
        norm = self.gradient_norm()
        self.gradient = self.gradient * min(1, max_norm / (norm + 1e-6))
        return norm

    def apply(self):
        self.optimizer.step({"coef": self.gradient})

    def clear_gradients(self, *, keep=False):
        self.gradient = 0.0

    def evaluate(self, batch, *, loss, outputs):
        values, labels = self.model(batch["x"]), batch.get("labels")
        mean = float(np.mean((values - labels) ** 2)) if loss else None
        return orchestra.BatchResult(mean, (values,), labels)

    def weights(self):
        return {"coef": self.model.coef}

    def load_weights(self, weights):
        self.model.coef[:] = weights["coef"]
