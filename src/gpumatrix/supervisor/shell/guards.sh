# shellcheck shell=sh
# The functions that frameworks/shell/ has a command call. Most keep out of the trace of `set -x`.

# Fails as the statement before it has, at a place where `set -e` acts.
gpumatrix_keep_status() {
  { gpumatrix_status=$?; } 2>/dev/null
  case $gpumatrix_status:$- in
    0:*) ;;
    *e*) echo "gpumatrix: line $1 of the command has failed. If it may, end it with \`|| true\`." >&2 ;;
  esac
  return "$gpumatrix_status"
}

# For the shells that get the command's own functions.
gpumatrix_export_functions() {
  [ -z "${BASH-}" ] || eval 'export -f $(compgen -A function gpumatrix_)'
} 2>/dev/null

# `wait` fails if any of its jobs has. A bare one leaves out those that the command has waited for, or has ended.

gpumatrix_add_job() {
  gpumatrix_forget_jobs
  gpumatrix_jobs="$gpumatrix_jobs $! "
} 2>/dev/null

# A subshell also forgets those of its parent.
gpumatrix_forget_jobs() {
  IFS=' ' read -r gpumatrix_pid _ </proc/self/stat
  [ "$gpumatrix_pid" = "${gpumatrix_owner-}" ] || gpumatrix_owner=$gpumatrix_pid gpumatrix_jobs=
  for gpumatrix_job; do
    case $gpumatrix_jobs in
      *" $gpumatrix_job "*) gpumatrix_jobs="${gpumatrix_jobs%%" $gpumatrix_job "*}${gpumatrix_jobs#*" $gpumatrix_job "}" ;;
    esac
  done
} 2>/dev/null

gpumatrix_kill() {
  case "${1-} ${2-} " in
    "-0 "* | "-s 0 " | *STOP" "* | *CONT" "* | *USR[12]" "*) ;;
    *) gpumatrix_forget_jobs "$@" ;;
  esac
  kill "$@"
}

gpumatrix_wait() {
  gpumatrix_forget_jobs "$@"
  gpumatrix_status=0
  case ${1-} in
    -*) wait "$@"; return ;;
    ?*)
      for gpumatrix_job; do wait "$gpumatrix_job" || gpumatrix_status=$?; done
      return "$gpumatrix_status"
      ;;
  esac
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

# Runs a program whose output or status may not show. Of a test program it keeps both.
# With `exec` for `call`, any other program takes the shell's place. `last` comes before the command's own `exec`.
gpumatrix_capture() {
  { local - && set +x; gpumatrix_how=$1 && shift; } 2>/dev/null
  [ "$gpumatrix_how" != last ] || shift
  if ! gpumatrix_has_tests "$@"; then
    [ "$gpumatrix_how" = call ] || case $(command -v "$1") in */*) exec "$@" ;; esac
    "$@"
    return
  fi
  gpumatrix_new_start "$@"
  case " $* " in
    *" -m unittest "*) set -- gpumatrix_swapped gpumatrix_copying gpumatrix_swapped "$@" ;; # it sums up on stderr
    *) set -- gpumatrix_copying "$@" ;;
  esac
  [ "$gpumatrix_how" != last ] || { "$@"; exit; }
  "$@"
}

gpumatrix_swapped() {
  "$@" 9>&1 >&2 2>&9 9>&-
}

gpumatrix_copying() {
  gpumatrix_status=0
  if [ -t 1 ]; then
    GTEST_OUTPUT=$gpumatrix_report "$@" || gpumatrix_status=$?
  elif [ -f /dev/stdout ]; then
    { gpumatrix_size=$(LD_PRELOAD='' wc -c </dev/fd/9); } 9>&1
    GTEST_OUTPUT=$gpumatrix_report "$@" || gpumatrix_status=$?
    { LD_PRELOAD='' tail -c +$((gpumatrix_size + 1)) /dev/fd/9 | LD_PRELOAD='' tail -c 65536; } \
      9>&1 >|"$gpumatrix_start.output" || :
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
  case ${1-/} in */*) ;; *) set -- "$(command -v "$1")" "$@" ;; esac
  for gpumatrix_word; do
    case $gpumatrix_word in
      pytest | */pytest | unittest) return 0 ;;
      */*) [ -f "$gpumatrix_word" ] && [ -x "$gpumatrix_word" ] &&
        LD_PRELOAD='' LC_ALL=C grep -qE "$GPUMATRIX_SIGNATURES" -- "$gpumatrix_word" && return 0 ;;
    esac
  done
  return 1
} 2>/dev/null
