import platform
import subprocess
import sys

import pytest

COUNT_PAGE_FAULTS_SCRIPT = """
import resource
from contextlib import suppress
from lapsight.experiments.cli import main
with suppress(SystemExit):
    main()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len(bytearray(b"x") * 2**26)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The mallopt settings require glibc")
def test_cli_reuses_freed_memory_without_page_faults():
    command = [sys.executable, "-P", "-c", COUNT_PAGE_FAULTS_SCRIPT, "--version"]
    assert int(subprocess.check_output(command).split()[-1]) < 16
