"""`hf-timestamp compare` for `accelerate launch`. It takes the same flags."""

import sys

from hf_timestamp.cli.main import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
