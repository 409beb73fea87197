{% autoescape false %}{# The filter `xml` escapes, in half the time. #}
<?xml version="1.0" encoding="utf-8"?>
{% set no_verdict = 1 if summary.exit_status == 2 and not totals["error"] else 0 %}
{% set attributes = {"tests": summary.calls + no_verdict, "failures": totals["failure"], "errors": totals["error"] + no_verdict,
                     "skipped": totals["skipped"], "time": summary.run.seconds|round(3)}|xmlattr %}
<testsuites name="apicheck"{{ attributes }}>
<testsuite name="{{ summary.run.dump|xml }}"{{ attributes }}>
<properties><property name="device" value="{{ summary.device|xml }}"/><property name="verdict" value="{{ summary.verdict|xml }}"/></properties>
{% if no_verdict %}<testcase classname="apicheck" name="coverage"><error message="{{ summary.verdict|xml }}"/></testcase>{% endif %}
{% for api, name, result, tag, text in cases %}
{{ '<testcase classname="%s" name="%s">' % (api|xml, name|xml) }}
{%- if tag == "failure" %}<failure type="{{ result.status.value }}" message="{{ text|xml }}">{{ text|xml }}</failure>
{%- elif tag == "system-out" %}<system-out>{{ text|xml }}</system-out>
{%- elif tag %}<{{ tag }} message="{{ text|xml }}"/>
{%- endif %}</testcase>
{% endfor %}
</testsuite>
</testsuites>
{% endautoescape %}
