import pytest

from harness import UsageError, run_audit
from harness.report.advice import build_advice
from harness.report.verdicts import Audit, find_audit, read_audit
from tests.records.examples import make_record
from tests.report.examples import make_run, make_sections

AUDIT = """\
method,label,claim,verdict,exact,refuted,passed,evidence,problems,source_digest,layer,layers,status
mine,mine,unbiased,consistent,False,False,True,,,source-1,,2,ok
mine,mine,unbiased,biased,False,True,False,entry is off (12 nodes; edges 0-1 0-3),,source-1,,2,ok
mine,"mine:k=2/2,on=true",unbiased,consistent,True,False,True,,,source-1,,2,ok
'=odd,'=odd,unbiased,inconclusive,False,False,False,,it raised,source-1,,2,ok
slow,slow,unbiased,inconclusive,False,False,False,,,source-1,,2,timeout
"""
OLD_AUDIT = """\
method,label,claim,verdict,exact,refuted,passed,evidence,problems
gcn,gcn,exact,consistent,True,False,True,,
"""
NOT_AS_RUN = ("not audited as run", "–", "mine was found REFUTED.")


def get_verdict(audit, record):
    [section] = make_sections([record])
    return audit.get_verdict(section.rows[0])


@pytest.fixture(params=["clean", "spreadsheet"])
def audit(request, tmp_path):
    text = AUDIT
    if request.param == "spreadsheet":
        text = "\ufeff" + text.replace("\n", "\r\n").replace("True", "TRUE")
    (tmp_path / "audit.csv").write_bytes(text.encode())
    return Audit(read_audit(tmp_path))


@pytest.mark.parametrize(
    ("method", "changes", "expected"),
    [
        ("mine", {}, ("failed", "REFUTED", "entry is off")),
        ("mine", {"settings": {"on": True, "k": [2, 2]}}, ("passed", "consistent (exact)", "")),
        ("mine", {"settings": {"k": [9]}}, NOT_AS_RUN),
        ("mine", {"protocol": {"layer": "gat"}}, NOT_AS_RUN),
        ("mine", {"protocol": {"layers": 3}}, NOT_AS_RUN),
        ("=odd", {}, ("failed", "BROKEN", "it raised")),
        ("slow", {}, ("incomplete", "timeout", "")),
        ("other", {}, ("not audited", "–", "")),
    ],
)
def test_a_row_gets_the_worst_verdict_on_its_own_settings(audit, method, changes, expected):
    assert get_verdict(audit, make_run(method, claim="unbiased", **changes)) == expected


def test_a_failed_audit_is_a_warning_on_the_recommendation(audit):
    [advice] = build_advice(make_sections([make_run("mine"), make_run("slow", valid=(9,))]), audit)
    assert {choice.warning for choice in advice.choices} == {"mine failed the audit."}
    assert [text for text in advice.cautions if "audit" in text] == ["mine failed the audit."]


def test_a_verdict_on_other_code_is_never_shown(audit):
    record = make_run("mine", claim="unbiased", source_digest="source-2")
    assert get_verdict(audit, record)[:2] == ("stale", "–")
    assert audit.list_failures(make_sections([record])[0].rows) == []


def test_an_audit_without_digests_applies_only_to_old_records(tmp_path):
    (tmp_path / "audit.csv").write_text(OLD_AUDIT)
    audit = Audit(read_audit(tmp_path))
    assert get_verdict(audit, make_record(results_version=None)).status == "passed"
    assert get_verdict(audit, make_run()).status == "stale"


def test_without_an_audit_the_claims_are_marked():
    table = Audit().build_table(make_sections([make_run()])[0].rows)
    assert table.to_frame().to_numpy().tolist() == [["gcn", "exact", "not audited"]]


def test_the_file_that_the_audit_writes_is_found_and_read(tmp_path):
    assert find_audit(tmp_path) is None
    run_audit("gcn", workers=0, out=tmp_path / "audit", progress=False)
    entries = read_audit(find_audit(tmp_path))
    record = make_record(source_digest=entries[0].get("source_digest", ""))
    assert get_verdict(Audit(entries), record) == ("passed", "consistent (exact)", "")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read the audit"), (b"a,b\n", "no column method"), (b"\xff\xfe", "not CSV")],
)
def test_an_invalid_audit_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "audit.csv").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_audit(tmp_path)
