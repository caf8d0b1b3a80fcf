import io
import sys

import pytest

from plfed.export.predictions import write_rows


@pytest.mark.parametrize("end", ["\n", "\r\n"], ids=["Linux", "Windows"])
def test_rows_on_standard_output_end_as_the_systems_lines_do(monkeypatch, end):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), newline=end, write_through=True))
    write_rows([{"client": "a", "input": 1, "prediction": "home"}], None)
    assert written.getvalue().decode() == f"client,input,prediction{end}a,1,home{end}"
