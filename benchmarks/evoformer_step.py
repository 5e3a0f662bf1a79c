"""A train step of AlphaFold 2's Evoformer stack, with remat. See other_code.py to run it.

own          its bfloat16 setting, with fp32 parameters
mpjax-mixed  its fp32 model under mixed_bfloat16
mpjax        its fp32 model under fast_bfloat16
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import optax
import other_code

import mpjax

POLICIES = {"own": None, "mpjax-mixed": "mixed_bfloat16", "mpjax": "fast_bfloat16"}


def build(args, name):
    import haiku as hk
    from alphafold.model import config, layer_stack, modules, prng, utils

    policy = POLICIES[name]
    settings = config.model_config("model_1").model
    settings.global_config.bfloat16 = not policy
    sizes = settings.embeddings_and_evoformer
    dtype = jnp.float32 if policy else jnp.bfloat16

    @hk.transform
    def net(batch):
        block = modules.EvoformerIteration(sizes.evoformer, settings.global_config, False)
        activations, masks = jax.tree.map(lambda x: x.astype(dtype), batch)

        @hk.remat
        def layer(carry):
            activations, key = carry
            key, subkey = key.split()
            return block(activations, masks, is_training=True, safe_key=subkey), key

        with contextlib.nullcontext() if policy else utils.bfloat16_context():
            stack = layer_stack.layer_stack(args.layers)(layer)
            activations, _ = stack((activations, prng.SafeKey(hk.next_rng_key())))
        return jax.tree.map(lambda x: x.astype(jnp.float32), activations)

    tx = optax.adamw(1e-3)
    if policy:
        net, tx = mpjax.with_policy(net, policy), mpjax.optimizer(tx)

    shaped = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    msa, pair = (args.sequences, args.residues), (args.residues, args.residues)
    batch = (
        {"msa": shaped((*msa, sizes.msa_channel)), "pair": shaped((*pair, sizes.pair_channel))},
        {"msa": shaped(msa), "pair": shaped(pair)},
    )

    def init():
        params = net.init(jax.random.key(0), jax.tree.map(jnp.zeros_like, batch))
        return params, tx.init(params), jax.random.PRNGKey(1)

    def step(state, batch):
        params, opt_state, key = state
        key, dropout = jax.random.split(key)

        def loss_fn(params):
            return sum(jnp.mean(x**2) for x in net.apply(params, dropout, batch).values())

        both = mpjax.value_and_grad(loss_fn, opt_state) if policy else jax.value_and_grad(loss_fn)
        loss, grads = both(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state, key), loss

    return init, step, batch


def main():
    parser = other_code.parser(__doc__, POLICIES, layers=48)
    parser.add_argument("--residues", type=int, default=256)
    parser.add_argument("--sequences", type=int, default=128)
    args = other_code.parse(parser)
    other_code.measure(args, "evoformer", functools.partial(build, args))


if __name__ == "__main__":
    main()
