# Lists each program's forward and backward jobs as they run, with the loops unrolled.
$1 == "plan.program" { print "rank" }
$1 == "plan.loop" { trips = $2; step = $4; count = 0 }
$1 == "plan.job" && $2 ~ /[FB]/ {
  if (trips) { letters[count] = substr($2, 2, 1); firsts[count++] = $4 } else print substr($2, 2, 1) $4
}
trips && /^    }/ {
  for (trip = 0; trip < trips; trip++)
    for (i = 0; i < count; i++) print letters[i] firsts[i] + trip * step
  trips = 0
}
