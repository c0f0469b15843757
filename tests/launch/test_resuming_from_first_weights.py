from irmanet.data.records import LeftOut
from irmanet.data.seen import SeenImages
from tests.harness import NETWORK
from tests.launch.test_resuming import EVERY_STEP, interrupt


def test_a_stopped_run_resumes_when_more_copies_are_recognised(work, irmanet, trained, monkeypatch):
    start = f"model.init={trained('network')}"
    interrupt(irmanet, "train", *NETWORK, EVERY_STEP, start, "hydra.run.dir=run", at=1)
    monkeypatch.setattr(SeenImages, "among", lambda _, records: [LeftOut(records[0], "a copy")])
    interrupt(irmanet, "resume", "run", at=1)
