# Adds the job kit:sync-push, which has Kit Agency sync .slopkit/ and fails on an invalid file. It holds no secret.
spec:
  inputs:
    url:
      description: The acceptor's address, as runners reach it.
    image:
      description: Any image with sh and curl.
      default: curlimages/curl:8.11.1
---
kit:sync-push:
  # GitLab makes no pipeline of .pre and .post jobs alone. So this job joins the pipelines that the project has, and
  # never makes one of its own that could pass for "pipeline must succeed".
  stage: .post
  needs: []
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH
  image:
    name: $[[ inputs.image ]]
    entrypoint: [""]
  inherit:
    default: [tags]
  variables:
    GIT_STRATEGY: none
    KIT_SYNC_URL: "$[[ inputs.url ]]"
  id_tokens:
    KIT_ID_TOKEN:
      aud: kit-agency
  interruptible: true
  timeout: 10m
  # Only an invalid file fails the pipeline. If Kit Agency cannot answer, the job ends with a warning.
  allow_failure:
    exit_codes: [75]
  script:
    - |
      case "$KIT_SYNC_URL" in
        http://* | https://*) ;;
        *) echo "The include's input url is not the acceptor's address."; exit 75 ;;
      esac
      answer=$(mktemp)
      failures=0
      for _ in $(seq 20); do
        : > "$answer"
        status=$(printf 'Authorization: Bearer %s\n' "$KIT_ID_TOKEN" |
          curl --silent --show-error --connect-timeout 5 --max-time 25 --request POST --header @- \
            --output "$answer" --write-out '%{http_code}' "${KIT_SYNC_URL%/}/sync") || status=000
        cat "$answer"
        case "$status" in
          200) exit 0 ;;
          422) exit 1 ;;
          202) ;;
          000 | 502 | 503 | 504) failures=$((failures + 1)); [ "$failures" -lt 4 ] || break; sleep 3 ;;
          *) break ;;
        esac
      done
      echo "Kit Agency gave no result (HTTP $status). Its webhook or its sweep will still sync this push."
      exit 75
