from rollbook.consumers.trainer.charts import Charts
from rollbook.schemas.records import Evaluation


def evaluation(step, reward):
    return Evaluation("sums", step, step, 10, 1, 36, 2, reward, {1: reward, 8: None})


def test_each_evaluation_is_charted_once_at_its_step_even_if_another_service_fails():
    sent = []
    charts = Charts([lambda step, values: 1 / 0, lambda *point: sent.append(point)], evaluated=True)
    charts.add_evaluations([evaluation(0, 0.25)])
    charts.add_evaluations([evaluation(0, 0.25), evaluation(4, 0.5)])
    assert [step for step, _ in sent] == [0, 4]
    figures = {"reward": 0.5, "pass@1": 0.5, "dead": 1, "errors": 2}
    assert sent[1][1] == {f"evaluation/sums/{name}": value for name, value in figures.items()}
