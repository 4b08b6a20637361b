# A task for lm-evaluation-harness. A language model wrote its questions. Run it from the root of a clone.
task: quiz
dataset_path: json
dataset_kwargs:
  data_files:
    test: benches/clients/quiz.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
