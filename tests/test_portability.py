"""What lets the tests on emulated 64-lane waves speak for every kernel."""

import re

from support import ROOT

WAVE_WIDE = re.compile(r"__(shfl|ballot|any|all|match|reduce|activemask|syncwarp|lane_id)|warpSize")


def test_only_the_vendor_header_exchanges_between_lanes():
    sources = [path for path in (ROOT / "src").rglob("*.*") if path.parent.name != "runtime"]
    assert len(sources) > 50
    assert [path.name for path in sources if WAVE_WIDE.search(path.read_text("utf-8"))] == []
    assert WAVE_WIDE.search((ROOT / "src/runtime/vendor.h").read_text("utf-8"))
