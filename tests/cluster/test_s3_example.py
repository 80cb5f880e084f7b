"""The example that trains from a bucket under torchrun."""

import os
import re

import pytest
from loopback import ADDRESS, HERE, run


@pytest.mark.skipif(not os.environ.get("SLOW_TESTS"), reason="takes a minute; set SLOW_TESTS=1")
def test_a_job_on_parquet_in_a_bucket_is_killed_and_sees_each_row_once_an_epoch_on_more_ranks(tmp_path):
    launcher = [str(HERE / "loopback.py"), "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
    launcher += [f"--rdzv-endpoint={ADDRESS}:0", f"--local-addr={ADDRESS}"]
    code = f"import s3_parquet; s3_parquet.TORCHRUN[1:] = {launcher}; s3_parquet.main()"
    output = run("-c", code, cwd=tmp_path, NO_PROXY=ADDRESS, AWS_EC2_METADATA_DISABLED="true")
    steps = "2 ranks start after step 0.*was killed.*3 ranks start after step 40.*has finished.*seen 4 to 4 times"
    assert re.search(steps, output, re.DOTALL), output
    assert int(re.search(r"(\d+)% of the other digits", output)[1]) > 80
