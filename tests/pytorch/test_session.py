"""The scenarios that the native worker's session is held to, against the Python one."""

import pytest
from halfstep.rpc_channel import RpcChannel
from halfstep.worker.session import Reply, Run, Session, Settle
from harness import ROOT

SCENARIOS = sorted((ROOT / "tests/scenarios").glob("*.txt"))


def task(text):
    generation, _, sequence = text.partition(".")
    return {"job_id": "job-1", "generation": int(generation), "sequence": int(sequence or 0)}


def name(task_id):
    return f"{task_id.generation}.{task_id.sequence}"


def describe(effect):
    if isinstance(effect, Settle):
        return f"settle {name(effect.decision.task)}"
    if isinstance(effect, Run):
        return f"run {name(effect.plan.id)}"
    if isinstance(effect, Reply):
        return f"reply {name(effect.report['task'])}"
    return type(effect).__name__.lower()


def play(session, event, directive):
    verb, *words = event.split()
    if verb == "hello":
        kept = session.rejoin_info()
        return (
            f"kept {name(kept['task'])}" + " with gradient" * kept["holds_gradient"] if kept else ""
        )
    if verb == "disconnect":
        return ", ".join(map(describe, session.on_disconnected()))
    if verb in ("finish", "fail"):
        task_id = directive(plan={"id": task(words[0])}).plan.id
        result = "error" if verb == "fail" else "formed" if task_id.sequence == 1 else "trained"
        return ", ".join(map(describe, session.on_finished({"task": task_id, result: {}})))
    fields = {}
    for verb, number, *rest in map(str.split, event.split(",")):
        if verb in ("apply", "retry"):
            fields["decision"] = {"task": task(number), "verdict": f"VERDICT_{verb.upper()}"}
        elif verb == "release":
            fields |= {"release": "job-1", "released_generation": int(number)}
        else:
            fields["plan"] = {"id": task(number), verb: {"keep_replica": True} if rest else {}}
    return ", ".join(map(describe, session.on_directive(directive(**fields))))


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda path: path.stem)
def test_it_gives_the_effects_of_the_scenario(scenario, cluster):
    _, response = RpcChannel(cluster.address)._describe("WorkerService/Connect")
    session = Session()
    lines = [line for line in scenario.read_text().splitlines() if line and line[0] != "#"]
    assert lines
    for line in lines:
        event, expected = map(str.strip, line.split("=>"))
        assert play(session, event, lambda **f: response(directive=f).directive) == expected, line
