# What Kingfisher's own rules pass over and a model's project often holds. The first group is the secret.
rules:
  - id: sagegen.password
    name: A password or key that is given as text, and that has letters and digits
    # As in a = "...", a: str = "...", "a": "..." and environ["a"] = "...". A value with brackets is code.
    pattern: >-
      (?i)(?:password|passwd|passphrase|_pwd|_pass|secret|secret_?key|access_?key|api_?key|(?:auth|access|api)_?token)\\?["']?\]?[ \t]*(?::[ \t]*[a-z\[\]| ]{3,20}=|[:=])[ \t]*\\?["']([a-z0-9!@#%^&*+=_?~-][a-z0-9!@#$%^&*+=_?~/.-]{5,199})\\?["']
    pattern_requirements: &plain_text
      min_digits: 1
      min_lowercase: 1
      ignore_if_contains: [example, dummy, fake, your, xxx, placeholder]

  - id: sagegen.default-password
    name: The same as a variable's default
    pattern: >-
      (?i)(?:getenv|putenv|\.get|\.setdefault)\(\s*["']\w*(?:password|passwd|passphrase|_pwd|_pass|secret|secret_?key|access_?key|api_?key|(?:auth|access|api)_?token)["']\s*,\s*(?:default\s*=\s*)?\\?["']([a-z0-9!@#%^&*+=_?~-][a-z0-9!@#$%^&*+=_?~/.-]{5,199})\\?["']
    pattern_requirements: *plain_text

  - id: sagegen.unquoted-password
    name: The same in YAML, an INI file or a shell script
    path: '(?i)(?:^|/)[^./]+$|\.(?:ya?ml|ini|cfg|conf|properties|sh|txt|env)$|(?:^|/)env\.[a-z]{3,}$'
    pattern: >-
      (?i)(?:password|passwd|passphrase|_pwd|_pass|secret|secret_?key|access_?key|api_?key|(?:auth|access|api)_?token)[ \t]*[:=][ \t]*([a-z0-9@%^+=_?~/-][a-z0-9!@#$%^&*+=_?~/-]{5,199})(?:\s|$)
    pattern_requirements: *plain_text

  - id: sagegen.netrc-password
    name: A password in a netrc file
    path: '(?i)netrc[^/]*$'
    pattern: (?:^|\s)password[ \t]+([^\s$]\S{3,199})

  - id: sagegen.token
    name: A token that is too long and too mixed to be one of a vocabulary
    pattern: >-
      (?i)token\\?["']?\]?[ \t]*(?::[ \t]*[a-z\[\]| ]{3,20}=|[:=])[ \t]*\\?["']([a-z0-9]{24,199})\\?["']
    pattern_requirements:
      min_digits: 2
      ignore_if_contains: [example, dummy, fake, your, xxx, placeholder]

  - id: sagegen.aws-secret-key
    name: An AWS secret key with no id beside it
    pattern: >-
      (?i)secret_?access_?key["'\] \t]*[:=,][ \t]*["']?([a-z0-9/+]{40})(?:["'\s]|$)
    pattern_requirements:
      ignore_if_contains: [example, xxxxxx]

  - id: sagegen.service-key
    name: A key of Weights & Biases or Kaggle, which is plain hexadecimal
    pattern: >-
      (?i)(?:wandb\.login\(\s*(?:key\s*=)?|kaggle_key["'\] \t]*[:=,]|"username"\s*:\s*"[^"]{1,60}"\s*,\s*"key"\s*:)\s*["']?([0-9a-f]{32,40})\b

  - id: sagegen.credentials-in-pip-address
    name: A password, or a token in place of a user, in an address for pip
    path: '(?i)(?:requirements|constraints)[^/]*\.(?:txt|in)$|pip\.(?:conf|ini)$'
    pattern: >-
      https?://((?:[^\s/:@]*:[^\s/@$][^\s/@]*)|(?:[^\s/:@$]{20,}:?))@

  - id: sagegen.aws-access-key
    name: An AWS access key's id, whose secret the console's CSV file puts beside it with no label
    pattern: \b(A[KS]IA[A-Z0-9]{16})\b
    pattern_requirements:
      ignore_if_contains: [example]

  - id: sagegen.huggingface-token
    name: A Hugging Face token, wherever it stands in a line
    pattern: \b(hf_[A-Za-z0-9]{34})\b
    pattern_requirements:
      ignore_if_contains: [xxxxxx]
