"""Linear regression on PyTorch and Lightning. See `torchreg train --help` and `torchreg predict --help`."""

import sys

from torchreg.cli.exit_status import run_command
from torchreg.cli.flags import OptionParser
from torchreg.cli.process import run_process
from torchreg.predict import predict
from torchreg.train import train

COMMANDS = {"train": train, "predict": predict}


def main() -> None:
    parser = OptionParser("torchreg", __doc__, "%(prog)s {train,predict} ...")
    parser.add_argument("command", choices=COMMANDS)
    run_process(lambda: run_command(lambda: COMMANDS[parser.parse_options(sys.argv[1:2])["command"]](sys.argv[2:])))


if __name__ == "__main__":
    main()
