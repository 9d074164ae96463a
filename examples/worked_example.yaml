# Small enough to follow by hand: x = [2, 1, 3]
#   relu(w1 x) = [4, 4, 7, 6];  w2 of that = [11, 17, 14];  plus x = [13, 18, 17]
activation: relu
residual: true
weights:
  w1: [[1, 2, 0], [0, 1, 1], [2, 0, 1], [1, 1, 1]]
  w2: [[1, 0, 1, 0], [0, 1, 1, 1], [1, 1, 0, 1]]
