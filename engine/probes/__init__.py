"""Probes: simple models that are fitted to cached features, to measure what each layer holds.

Start at `fit`, in run.py. A probe is one row of its table. In the order in which a fit meets them:

What to measure (design/). No layer is involved yet, so all of this is found once for a dataset.

    Union           Several datasets seen as one, which all that follows takes for a dataset.
    Target          What to predict: classes, several labels, or a number for each row.
    Partition       Which rows may be trained on and which are tested: the dataset's split, or outer folds.
    Design          A target with its partition, its score and any other datasets that it is tested on.
    TrainingSample  The rows that one model trains on, and the inner folds that choose its penalty.
    Problem         What one model is given: a training sample, its labels, and the rows to predict.
    Evaluation      The test rows behind one score, and the problem that predicts each: one for each fold.

What to compute (requests.py and runtime/)

    LayerFit        One problem, for one solver, on one layer's features. It gives one trained model.
    PlannedProbe    One evaluation, for one solver, on one layer. It needs a layer fit for each problem.
    Job             The probes of a few layers, which are read once. A thread or a worker runs it.
    Batch           Those layer fits of a job that have one shape. A solver trains them together.

What comes back (solvers/, runtime/results.py and store/)

    Solution        A solver's outputs for a batch.
    FinishedProbe   A probe's scores and predictions. The store keeps it, so that it is never fitted twice.
"""
