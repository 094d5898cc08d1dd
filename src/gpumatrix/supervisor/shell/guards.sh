# shellcheck shell=sh
# The functions that frameworks/shell.py has a command call. Most keep out of the trace of `set -x`.

# Fails as the statement before it has, at a place where `set -e` acts.
gpumatrix_keep_status() {
  { gpumatrix_status=$?; } 2>/dev/null
  case $gpumatrix_status:$- in
    0:*) ;;
    *e*) echo "gpumatrix: line $1 of the command has failed. If it may, end it with \`|| true\`." >&2 ;;
  esac
  return "$gpumatrix_status"
}

# A bare `wait` fails with the first job that has, unless the command has itself waited for that job, or ended it.

gpumatrix_jobs=

gpumatrix_add_job() {
  gpumatrix_jobs="$gpumatrix_jobs $! "
} 2>/dev/null

gpumatrix_forget_jobs() {
  for gpumatrix_job; do
    case $gpumatrix_jobs in
      *" $gpumatrix_job "*) gpumatrix_jobs="${gpumatrix_jobs%%" $gpumatrix_job "*}${gpumatrix_jobs#*" $gpumatrix_job "}" ;;
    esac
  done
} 2>/dev/null

gpumatrix_kill() {
  gpumatrix_forget_jobs "$@"
  kill "$@"
}

gpumatrix_wait() {
  gpumatrix_forget_jobs "$@"
  [ $# -eq 0 ] || { wait "$@"; return; }
  gpumatrix_status=0
  while [ -n "$gpumatrix_jobs" ]; do
    gpumatrix_job=${gpumatrix_jobs# }
    gpumatrix_job=${gpumatrix_job%% *}
    gpumatrix_forget_jobs "$gpumatrix_job"
    wait "$gpumatrix_job" 2>/dev/null || case $? in
      130 | 143) ;; # SIGINT or SIGTERM, as from pkill
      *) gpumatrix_status=$? ;;
    esac
  done
  wait
  [ "$gpumatrix_status" -eq 0 ] ||
    echo "gpumatrix: a job in the background has failed. If it may, write \`wait || true\`." >&2
  return "$gpumatrix_status"
}

# output/starts.py sets the variables GPUMATRIX_STARTS and GPUMATRIX_SIGNATURES, and reads these files.

# Notes the start of a program, and prints a value for its GTEST_OUTPUT.
gpumatrix_note() {
  gpumatrix_new_start "$@"
  printf %s "$gpumatrix_report"
} 2>/dev/null

gpumatrix_new_start() {
  gpumatrix_report=${GTEST_OUTPUT-}
  [ -n "${GPUMATRIX_STARTS-}" ] || return 0
  IFS=' ' read -r gpumatrix_pid _ </proc/self/stat
  gpumatrix_count=$((${gpumatrix_count-0} + 1))
  gpumatrix_start=$GPUMATRIX_STARTS/$$-$gpumatrix_pid-$gpumatrix_count
  gpumatrix_report=${gpumatrix_report:-xml:$gpumatrix_start.xml}
  printf '%s\0' "$PWD" "$PATH" "$@" >|"$gpumatrix_start.words" || :
} 2>/dev/null

# Runs a program whose output may not reach the log. Of a test program it keeps a copy of that output.
# With `exec` for `call`, any other program takes the shell's place.
gpumatrix_capture() {
  { gpumatrix_how=$1 && shift; } 2>/dev/null
  if ! gpumatrix_has_tests "$@"; then
    [ "$gpumatrix_how" = call ] || case $(command -v "$1") in */*) exec "$@" ;; esac
    "$@"
    return
  fi
  gpumatrix_new_start "$@"
  case " $* " in
    *" -m unittest "*) gpumatrix_swapped gpumatrix_copying gpumatrix_swapped "$@" ;; # it sums up on stderr
    *) gpumatrix_copying "$@" ;;
  esac
}

gpumatrix_swapped() {
  "$@" 9>&1 >&2 2>&9 9>&-
}

gpumatrix_copying() {
  gpumatrix_status=0
  if [ -t 1 ] || [ -f /dev/stdout ]; then
    GTEST_OUTPUT=$gpumatrix_report "$@" || gpumatrix_status=$?
    [ -t 1 ] || LD_PRELOAD='' tail -c 65536 /dev/fd/9 9>&1 >|"$gpumatrix_start.output" || :
  else
    { GTEST_OUTPUT=$gpumatrix_report "$@" || echo $? >|"$gpumatrix_start.status"; } |
      LD_PRELOAD='' tee "$gpumatrix_start.output" || :
    [ ! -f "$gpumatrix_start.status" ] || IFS=' ' read -r gpumatrix_status <"$gpumatrix_start.status"
  fi
  [ "$gpumatrix_status" -eq 0 ] || : >|"$gpumatrix_start.status"
  return "$gpumatrix_status"
}

gpumatrix_has_tests() {
  [ -n "${GPUMATRIX_STARTS-}" ] || return 1
  for gpumatrix_word; do
    case $gpumatrix_word in
      pytest | */pytest | unittest) return 0 ;;
      */*) [ -f "$gpumatrix_word" ] && [ -x "$gpumatrix_word" ] &&
        LD_PRELOAD='' LC_ALL=C grep -qE "$GPUMATRIX_SIGNATURES" -- "$gpumatrix_word" && return 0 ;;
    esac
  done
  return 1
} 2>/dev/null
