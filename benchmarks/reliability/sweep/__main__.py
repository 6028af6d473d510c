import argparse
import gc
import warnings
from collections import Counter

import transformers

from benchmarks.reliability.sweep.comparing import compare
from benchmarks.reliability.sweep.models import ARCHITECTURES

parser = argparse.ArgumentParser(prog="python -m benchmarks.reliability.sweep")
parser.add_argument("architectures", nargs="*", help="model types, such as llama; by default all")
architectures = parser.parse_args().architectures or ARCHITECTURES

transformers.logging.set_verbosity(transformers.logging.CRITICAL)
warnings.simplefilter("ignore")
gc.freeze()  # each `train` collects garbage, which would be slow with all that is imported

verdicts, paths, compared = Counter(), Counter(), []
for architecture in architectures:
    outcomes = compare(architecture)
    for name, outcome in outcomes.items():
        figures = f"update {outcome.update_error:.0e}, sampler {outcome.sampler_error:.0e}"
        if outcome.fp32_error:
            figures += f", in float64. In fp32 it is {outcome.fp32_error:.1e}, and TRL's own rounding is larger"
        text = outcome.obstacle or (f"WRONG: {outcome.fault}" if outcome.fault else figures)
        print(f"{architecture} ({name}): {text} [{' '.join(outcome.paths)}]", flush=True)
    ran = [outcome for outcome in outcomes.values() if not outcome.obstacle]
    if not ran:
        verdicts[outcomes["default"].obstacle.split(":")[0]] += 1
    else:
        verdicts["wrong" if any(outcome.fault for outcome in ran) else "right"] += 1
    paths.update({path for outcome in ran for path in outcome.paths})
    compared += ran

print(f"\ntransformers {transformers.__version__}, {len(architectures)} architectures: {dict(verdicts)}")
print(f"{len(compared)} configurations were compared. Architectures with each path on: {dict(paths)}")
for figure in ("update_error", "sampler_error"):
    print(f"largest {figure}: {max((getattr(outcome, figure) for outcome in compared), default=0):.1e}")
raise SystemExit(1 if verdicts["wrong"] else 0)
