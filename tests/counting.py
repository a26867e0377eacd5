import importlib
import warnings

import jax

from benchmarks import _compilers


def cost(chip, function, *args, **options):
    return _compilers.cost(_compilers.compile_for(chip, function, *args, **options))


def row_cost(chip, module, name, side="ours"):
    """The cost of one side of the first benchmark row whose name holds `name`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of the peers
        rows = importlib.import_module(f"benchmarks.{module}").rows()
        chosen = getattr(next(build for row, build in rows if name in row)(), side)
        return cost(chip, chosen.step, chosen.state)


def example_cost(chip, name, **options):
    module = importlib.import_module(f"jaxroll.examples.{name}")
    config, key = module.Config(), jax.random.key(0)
    agent = module.build(config, config.make_env())
    return cost(chip, agent.update, jax.eval_shape(agent.init, key), key, **options)
