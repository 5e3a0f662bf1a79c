"""Serves a pretrained ResNet-18 in fp16, and compares folding BatchNorm in fp32 and in fp16."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pretrained
from flax.traverse_util import unflatten_dict
from sklearn.datasets import load_sample_images

import mpjax

NAME = "timm/resnet18.a1_in1k"
EPSILON = 1e-5


class ResNet18(nn.Module):
    """Modules are named as in the checkpoint."""

    @nn.compact
    def __call__(self, x):
        def conv_norm(x, conv, norm, features, size, stride=1):
            x = nn.Conv(features, (size, size), stride, size // 2, use_bias=False, name=conv)(x)
            return nn.BatchNorm(use_running_average=True, epsilon=EPSILON, name=norm)(x)

        x = nn.relu(conv_norm(x, "conv1", "bn1", 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, features in enumerate((64, 128, 256, 512), 1):
            for block in range(2):
                at, stride = f"layer{stage}.{block}.", 2 if stage > 1 and block == 0 else 1
                y = nn.relu(conv_norm(x, at + "conv1", at + "bn1", features, 3, stride))
                y = conv_norm(y, at + "conv2", at + "bn2", features, 3)
                if stride == 2:
                    x = conv_norm(x, at + "downsample.0", at + "downsample.1", features, 1, 2)
                x = nn.relu(x + y)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def load_variables():
    variables = {}
    for key, tensor in pretrained.tensors(NAME).items():
        module, _, leaf = key.rpartition(".")
        if leaf.startswith("running_"):
            variables["batch_stats", module, leaf.removeprefix("running_")] = tensor
        elif leaf == "bias" or (leaf == "weight" and tensor.ndim == 1):
            variables["params", module, "bias" if leaf == "bias" else "scale"] = tensor
        elif leaf == "weight":
            variables["params", module, "kernel"] = tensor.transpose(*range(2, tensor.ndim), 1, 0)
    return jax.tree.map(jnp.asarray, unflatten_dict(variables))


def photographs():
    """scikit-learn's two sample photographs, whole and in four crops each."""
    crops = []
    for image in load_sample_images().images:
        crops.append(
            jax.image.resize(image[:, 106:533].astype(np.float32), (224, 224, 3), "linear")
        )
        crops += [image[y : y + 224, x : x + 224] for y in (40, 160) for x in (120, 280)]
    return (jnp.stack(crops) / 255 - jnp.array([0.485, 0.456, 0.406])) / jnp.array(
        [0.229, 0.224, 0.225]
    )


def folded_in_half(variables):
    """What an exporter makes that casts first: fp16 folds, and BatchNorms left as biases."""
    params, stats = jax.tree.map(
        lambda x: x.astype(jnp.float16), (variables["params"], variables["batch_stats"])
    )
    for name, running in stats.items():
        conv = params[name.replace("bn", "conv").replace("downsample.1", "downsample.0")]
        factor = params[name]["scale"] / jnp.sqrt(running["var"] + EPSILON)
        conv["kernel"] = conv["kernel"] * factor
        params[name] = {
            "scale": jnp.ones(factor.shape),
            "bias": params[name]["bias"] - running["mean"] * factor,
        }
        stats[name] = {"mean": jnp.zeros(factor.shape), "var": jnp.full(factor.shape, 1 - EPSILON)}
    return {"params": params, "batch_stats": stats}


def size(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def main():
    model, variables, x = ResNet18(), load_variables(), photographs()
    frozen = mpjax.for_inference(model.apply, variables, x[:1], policy="mixed_float16")
    print(f"{frozen}\nThat is {size(frozen) / size(variables):.3f} of the fp32 bytes.\n")

    expected = jax.jit(model.apply)(variables, x)
    unfolded = jax.jit(mpjax.with_policy(model, "mixed_float16").apply)
    print(f"{'':22} {'relative L2 error':>18} {'same top-1':>11}")
    for name, logits in [
        ("for_inference", frozen(x)),
        ("folded in fp16", unfolded(folded_in_half(variables), x)),
        ("mixed_float16, unfolded", unfolded(variables, x)),
    ]:
        error = jnp.linalg.norm(logits - expected) / jnp.linalg.norm(expected)
        agree = (logits.argmax(-1) == expected.argmax(-1)).sum()
        print(f"{name:23} {error:17.1e} {f'{agree} of {len(x)}':>11}")


if __name__ == "__main__":
    main()
