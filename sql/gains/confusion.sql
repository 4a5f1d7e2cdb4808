-- One row: the confusion matrix when a score of at least $threshold predicts the positive class.
with counts as (
    select
        sum(case when score >= $threshold then row_weight * label else 0 end) as tp,
        sum(case when score >= $threshold then row_weight * (1 - label) else 0 end) as fp,
        sum(case when score < $threshold then row_weight * label else 0 end) as fn,
        sum(case when score < $threshold then row_weight * (1 - label) else 0 end) as tn
    from $rows
)

select
    cast($threshold as double) as threshold,
    tp as true_positives,
    fp as false_positives,
    fn as false_negatives,
    tn as true_negatives,
    tp / nullif(tp + fp, 0) as "precision",
    tp / (tp + fn) as recall,
    tn / (tn + fp) as specificity,
    (tp + tn) / (tp + fp + fn + tn) as accuracy,
    2 * tp / (2 * tp + fp + fn) as f1
from counts
