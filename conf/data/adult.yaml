# @package _global_
# The values are those that UCI's description of the data set lists.
epochs: 5
data:
  name: adult
  _target_: privarena.data.tabular.adult
  task: classification
  url: https://archive.ics.uci.edu/ml/machine-learning-databases/adult/
  root: null
  offline: ${offline}
  train_size: null
  test_size: null # the publisher's test set
  held_out: 2500
  planted: 0
  group: sex
  columns:
    age: { min: 17, max: 90, integer: true, bins: [22, 26, 30, 35, 40, 45, 50, 60, 70] }
    capital-gain: { min: 0, max: 99999, integer: true, bins: [1, 5000, 7500] }
    capital-loss: { min: 0, max: 5000, integer: true, bins: [1, 1800] }
    hours-per-week: { min: 1, max: 99, integer: true, bins: [25, 35, 40, 41, 50, 60] }
    workclass:
      values:
        [Federal-gov, Local-gov, Never-worked, Private, Self-emp-inc, Self-emp-not-inc, State-gov, Without-pay]
      missing: true
    education:
      values:
        ["10th", "11th", "12th", "1st-4th", "5th-6th", "7th-8th", "9th", Assoc-acdm, Assoc-voc, Bachelors,
         Doctorate, HS-grad, Masters, Preschool, Prof-school, Some-college]
    marital-status:
      values:
        [Divorced, Married-AF-spouse, Married-civ-spouse, Married-spouse-absent, Never-married, Separated, Widowed]
    occupation:
      values:
        [Adm-clerical, Armed-Forces, Craft-repair, Exec-managerial, Farming-fishing, Handlers-cleaners,
         Machine-op-inspct, Other-service, Priv-house-serv, Prof-specialty, Protective-serv, Sales, Tech-support,
         Transport-moving]
      missing: true
    relationship:
      values:
        [Husband, Not-in-family, Other-relative, Own-child, Unmarried, Wife]
    race:
      values:
        [Amer-Indian-Eskimo, Asian-Pac-Islander, Black, Other, White]
    sex: { values: [Female, Male] }
    income: { values: ["<=50K", ">50K"] }
