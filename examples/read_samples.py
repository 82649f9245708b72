"""Prints a run's groups from its Kafka topic: python read_samples.py BROKER TOPIC"""

import sys

import pyarrow as pa
from kafka import KafkaConsumer

options = {"bootstrap_servers": sys.argv[1], "auto_offset_reset": "earliest", "consumer_timeout_ms": 3000}
for record in KafkaConsumer(sys.argv[2], **options):
    if (headers := dict(record.headers))["content-type"] != b"application/json":  # or else it is a reference
        [group] = pa.ipc.open_stream(record.value).read_all().to_pylist()
        print(int(headers["sequence"]), group["task_id"], [sample["reward"] for sample in group["samples"]])
