"""The names of run directories."""

from pathlib import Path

from helpers import make_houses

import torchreg


def test_run_name_joins_the_stems_of_the_data_and_the_config():
    for name in ("houses.csv", "flats.csv.gz"):
        make_houses().to_csv(name, index=False)
    Path("ridge.yaml").write_text("l2: 0.1")

    def train_run(data=None, **options):
        defaults = {"target": "price", "solver": "exact", "log_dir": "logs", "report": False}
        return torchreg.fit(data, **defaults | options).to_dict()["run"]

    run = train_run("houses.csv", config="ridge.yaml")
    assert run == train_run(resume=run) == train_run(resume=run, config="ridge.yaml") == "logs/houses-ridge/version_0"
    assert train_run(config=f"{run}/options.yaml") == "logs/houses-ridge/version_1"
    assert train_run("flats.csv.gz", config=f"{run}/options.yaml") == "logs/flats-ridge/version_0"
    assert train_run(make_houses(), config="ridge.yaml") == "logs/data-ridge/version_0"
    assert train_run("houses.csv", config="ridge.yaml", name="trial") == "logs/trial/version_0"
    assert train_run("houses.csv", config="ridge.yaml", log_dir=None) is None
    assert train_run(config=f"{train_run('houses.csv')}/options.yaml") == "logs/houses/version_1"
