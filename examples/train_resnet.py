"""Trains a small ResNet with BatchNorm on handwritten digits. Only the policy varies."""

import argparse
import pathlib

import digits
import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx
from flax.training import train_state
from tqdm import tqdm

import mpjax


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class TrainState(train_state.TrainState):
    batch_stats: dict


class LinenRun:
    def __init__(self, policy, tx, example):
        model = mpjax.with_policy(digits.ResNet(), policy)
        variables = jax.jit(model.init)(jax.random.key(0), example)
        self.state = TrainState.create(apply_fn=model.apply, tx=tx, **variables)

    @staticmethod
    @jax.jit
    def train_step(state, x, y):
        def loss_fn(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            logits, new = state.apply_fn(variables, x, train=True, mutable="batch_stats")
            return cross_entropy(logits, y), new["batch_stats"]

        (loss, stats), grads = mpjax.value_and_grad(loss_fn, state, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, batch_stats=stats), loss

    def step(self, x, y):
        self.state, loss = self.train_step(self.state, x, y)
        return loss

    def predict(self, x):
        variables = {"params": self.state.params, "batch_stats": self.state.batch_stats}
        return jax.jit(self.state.apply_fn)(variables, x).argmax(-1)


class NNXRun:
    def __init__(self, policy, tx, example):
        self.model = mpjax.with_policy(nnx.jit(lambda: digits.NNXResNet(nnx.Rngs(0)))(), policy)
        self.optimizer = nnx.Optimizer(self.model, tx, wrt=nnx.Param)

    @staticmethod
    @nnx.jit
    def train_step(model, optimizer, x, y):
        loss, grads = mpjax.value_and_grad(lambda m: cross_entropy(m(x), y), optimizer)(model)
        optimizer.update(model, grads)
        return loss

    def step(self, x, y):
        return self.train_step(self.model, self.optimizer, x, y)

    def predict(self, x):
        model = nnx.view(self.model, use_running_average=True)
        return nnx.jit(lambda m: m(x))(model).argmax(-1)

    @property
    def state(self):
        return nnx.state({"model": self.model, "optimizer": self.optimizer})

    @state.setter
    def state(self, state):
        nnx.update({"model": self.model, "optimizer": self.optimizer}, state)


def train(policy, api="linen", epochs=12, checkpoint_dir=None):
    """Returns the finished run and its held-out accuracy."""
    (x, y), (test_x, test_y) = digits.load()
    schedule = optax.cosine_decay_schedule(1e-2, epochs * (len(x) // digits.BATCH))
    tx = mpjax.with_loss_scaling(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule)))
    run = {"linen": LinenRun, "nnx": NNXRun}[api](policy, tx, x[:1])

    manager, done = None, 0
    if checkpoint_dir:
        directory = pathlib.Path(checkpoint_dir).resolve() / f"{api}-{policy}"
        manager = ocp.CheckpointManager(
            directory, options=ocp.CheckpointManagerOptions(max_to_keep=2)
        )
        if done := manager.latest_step() or 0:
            run.state = manager.restore(done, args=ocp.args.StandardRestore(run.state))

    progress = tqdm(
        range(done, epochs), desc=f"{policy:15}", initial=done, total=epochs, unit="epoch"
    )
    for epoch in progress:
        for batch in digits.batches(x, y, seed=epoch):
            loss = run.step(*batch)
        progress.set_postfix(loss=f"{loss:.4f}")
        if manager:
            manager.save(epoch + 1, args=ocp.args.StandardSave(run.state))
            manager.wait_until_finished()
    return run, float((run.predict(test_x) == test_y).mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--policy", nargs="+", default=["float32", "mixed_bfloat16", "mixed_float16"]
    )
    parser.add_argument("--api", choices=["linen", "nnx"], default="linen")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--checkpoint-dir", help="save here after each epoch, and resume from here")
    args = parser.parse_args()
    for policy in args.policy:
        try:
            mpjax.get_policy(policy)
        except ValueError as error:
            parser.error(str(error))

    rows = [f"\n{'policy':15} {'accuracy':>9} {'loss scale':>11} {'skipped steps':>14}"]
    for policy in args.policy:
        run, accuracy = train(policy, args.api, args.epochs, args.checkpoint_dir)
        metrics = mpjax.scaling_metrics(run.state if args.api == "linen" else run.optimizer)
        rows.append(f"{policy:15} {accuracy:9.2%} {metrics.scale:11.0f} {metrics.skipped_steps:14}")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
