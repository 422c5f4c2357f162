"""Every side-by-side measurement. AutoAttack takes about an hour of it on a CPU.

    pip install --no-deps pyautoattack torchattacks
    python perf/all.py [--published FOLDER] [--device cuda] [--threads N]

FOLDER holds the published networks named in hard_models.py. Without it, their cases are left out.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from timing import add_machine_options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--published", metavar="FOLDER")
    options = add_machine_options(parser).parse_args()
    scripts = [["pgd_vs_peers.py"], ["paper_attacks_vs_foolbox1.py"], ["others_vs_audit.py"]]
    scripts += [["audit_vs_autoattack.py", model] for model in ("single_step", "saturated")]
    if options.published:
        published = ["--published", options.published]
        scripts += [["audit_vs_autoattack.py", model, *published] for model in ("wong_kolter", "trades")]
        scripts += [["exact_truth.py", *published]]
    machine = ["--device", options.device, "--threads", str(options.threads)]
    for script, *arguments in [*(script + machine for script in scripts), ["commands.py"]]:
        print(f"\n## {script}", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)


if __name__ == "__main__":
    main()
