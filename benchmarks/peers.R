# The R peers: `Rscript peers.R NAME INPUT_DIRECTORY WARM_UP_DIRECTORY MAX_SECONDS SLOW_SECONDS`.
# Prints the seconds, and then a line for each part of the answer. Timed as `measure.time_call_once_if_slow` does.

cores <- parallel::detectCores()

read_npy <- function(path) {
  file <- file(path, "rb")
  on.exit(close(file))
  readBin(file, "raw", 8)
  header <- readChar(file, readBin(file, "integer", size = 2), useBytes = TRUE)
  shape <- as.integer(strsplit(sub(".*\\((.*)\\).*", "\\1", header), ",")[[1]])
  values <- readBin(file, if (grepl("<f8", header)) "double" else "integer", prod(shape), size = 8)
  if (length(shape) == 2) t(matrix(values, shape[2])) else values
}

read_input <- function(directory) {
  paths <- list.files(directory, "npy$", full.names = TRUE)
  setNames(lapply(paths, read_npy), sub(".npy", "", basename(paths)))
}

# glmnet's lambda is half of torchreg's l1. Its default threshold stops short of the others' objective.
fit_lasso_path <- function(data, l1s) {
  glmnet::glmnet(data$x, data$y, lambda = l1s / 2, standardize = FALSE, control = list(thresh = 1e-10))
}

geomspace <- function(from, to, points) exp(seq(log(from), log(to), length.out = points))

implementations <- list(
  glmnet_lasso = function(data) {
    fit_path <- function(points) fit_lasso_path(data, geomspace(data$l1_max, data$l1, points))
    path_lengths <- c(5, 10, 20)
    points <- path_lengths[which.min(sapply(path_lengths, function(points) system.time(fit_path(points))[["elapsed"]]))]
    function() {
      fit <- fit_path(points)
      list(fit$beta[, points], fit$a0[points])
    }
  },
  glmnet_path = function(data) function() {
    fit <- fit_lasso_path(data, data$l1_max * geomspace(1, 0.01, 100))
    list(fit$beta, fit$a0)
  },
  glmnet_cv = function(data) {
    doParallel::registerDoParallel(cores = cores)
    function() {
      fit <- glmnet::cv.glmnet(data$x, data$y, foldid = data$fold + 1, standardize = FALSE, parallel = TRUE)
      best <- coef(fit, s = "lambda.min")[, 1]
      list(best[-1], best[1])
    }
  },
  fixest_panel = function(data) {
    groups <- intersect(c("worker", "year", "firm"), names(data))
    frame <- data.frame(data$x, y = data$y, data[groups])
    inputs <- names(frame)[seq_len(ncol(data$x))]
    formula <- as.formula(paste("y ~", paste(inputs, collapse = "+"), "|", paste(groups, collapse = "+")))
    function() {
      fit <- fixest::feols(formula, frame, cluster = ~worker, nthreads = cores, lean = TRUE, notes = FALSE)
      list(coef(fit), fixest::se(fit))
    }
  }
)

arguments <- commandArgs(trailingOnly = TRUE)
prepare <- implementations[[arguments[1]]]
invisible(prepare(read_input(arguments[3]))())
call <- prepare(read_input(arguments[2]))
time_call <- function() system.time(answer <<- call())[["elapsed"]]
seconds <- time_call()
if (seconds <= as.numeric(arguments[5])) {
  seconds <- c()
  while (length(seconds) < 9 && sum(seconds) < as.numeric(arguments[4])) seconds <- c(seconds, time_call())
}
for (part in c(median(seconds), answer)) writeLines(paste(sprintf("%.17g", as.vector(part)), collapse = " "))
