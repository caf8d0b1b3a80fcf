import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from plfed.study import write_report
from plfed.study.figures import Plotter
from plfed.study.results import read_cells
from tests.cli.helpers import HOSTILE, TABLE, TINY, run, summary, write_visits
from tests.study.studies import write_study

ATTACK = "<img src=x onerror=alert(1)><script>document.title='owned'</script>"
# A page that frames the report at two widths, and writes down what the browser made of it.
PROBE = """<iframe src="s/report.html" width=1200></iframe><iframe src="s/report.html" width=400></iframe><pre></pre>
<script>onload = () => document.querySelector("pre").textContent = JSON.stringify([0, 1].map(i => {
  const page = frames[i].document, all = query => [...page.querySelectorAll(query)];
  return {
    images: all("img").map(image => image.naturalWidth), scripts: all("script").length,
    clients: all("#clients tbody th").map(cell => cell.innerText), sections: all("section").map(own => own.id),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    broken: all("nav a").filter(link => !page.querySelector(link.hash)).length,
  };
}))</script>"""


@pytest.mark.skipif(shutil.which("chromium") is None, reason="Chromium is not on PATH")
def test_the_page_in_chromium(tmp_path):
    write_visits("visits.csv", sites=[*HOSTILE, ATTACK[:28]], count=15, labels=["$x^$", ATTACK])
    run(f"compare {TABLE} --algorithms [Local,FPFC] --seeds [0,1] --grid '{{FPFC.lam: [0.5, 1]}}' --output s")
    Path("probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=120)
    for seen in json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", dom.stdout)[1])):
        assert seen["images"] == [2000] * 6
        assert seen["scripts"] == seen["overflow"] == seen["broken"] == 0
        assert sorted(seen["clients"]) == sorted([*HOSTILE, ATTACK[:28]])
        assert (
            " ".join(seen["sections"])
            == "notes results curves spread clients partition clusters settings config protocol"
        )


def test_a_single_run_against_a_baseline():
    run(f"fit {TINY} --trainer.run_dir a")
    run(f"fit {TINY} --algorithm Local --trainer.run_dir local")
    run(f"fit {TINY} --algorithm Local --trainer.seed 1 --trainer.run_dir other")
    run("report a --baseline local")
    page = Path("a/report.html").read_text(encoding="utf-8")
    assert f"{summary('a')['test/personal/accuracy']:.1%}" in page and "Gain over Local" in page
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    for name in ("scores", "curves", "spread", "gains", "partition"):
        assert Path(f"a/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Path(f"a/figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="has other data"):
        run("report a --baseline other")
    with pytest.raises(FileNotFoundError, match="no finished run and no study"):
        run("report nowhere")


def test_ten_thousand_clients_give_a_small_page_that_names_the_most_harmed():
    local = dict(zip(map("c{}".format, range(10_000)), np.random.default_rng(0).uniform(0.5, 0.8, 10_000), strict=True))
    shared = {client: value + 0.1 for client, value in local.items()} | {"c9876": 0.0}
    page = write_report(write_study([("Local", {}, 0, 0.5, local), ("FedRep", {}, 0, 0.6, shared)]))
    listed = re.findall(r"<bdi>(.*?)</bdi>", page.read_text(encoding="utf-8"))
    assert (listed[0], len(listed)) == ("c9876", 50)
    assert page.stat().st_size < 1e6


def test_a_study_in_which_everything_failed_says_so():
    page = write_report(write_study([("FedRep", {}, 0, None, ATTACK)]), "out/page.html").read_text(encoding="utf-8")
    assert "FedRep failed with seed 0. &lt;img" in page and "<script" not in page


def test_curves_are_the_mean_and_the_range_of_the_seeds_against_running_costs():
    [results] = read_cells(
        write_study([("FedAvg", {}, seed, value, {"a": 0.5}) for seed, value in enumerate([0.4, 0.8])])
    )
    panels = Plotter(results).curves().axes
    for axes, costs in zip(panels, ([1, 2], [1, 2], [1000, 2000]), strict=True):
        np.testing.assert_allclose(axes.lines[0].get_data(), [costs, [30, 60]])
        assert set(axes.collections[0].get_paths()[0].vertices[:, 1].round()) == {20, 40, 80}
